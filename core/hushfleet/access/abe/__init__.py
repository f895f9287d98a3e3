"""Attribute-based encryption: policies, the FABEO scheme, and envelopes made with it."""
