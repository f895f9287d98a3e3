"""Compression with a guaranteed error.

values - sketch -> quantiser -> predictor -> range coder -> block -> file, or cells

A sketch is an autoencoder's or a codebook's picture of the block, and may be absent. `blocks` is
the way in for arrays, and `tables` and `images` for files.
"""
