"""Compressing the signal, and sending it in cells of one size."""
