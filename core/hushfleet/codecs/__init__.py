"""Compression with a guaranteed error, and anomaly detection.

values - side prediction -> quantiser -> predictor -> range coder -> block -> cells, or a file

A side prediction is an autoencoder's or a codebook's estimate of the block, and may be absent.

- A device encodes `blocks`, joins them into `segments`, and sends those in `cells`.
- `predictor`, `side_prediction` and `kernel` do the coding of a block.
- `learning` fits a model that makes blocks smaller, with `regression`, `autoencoders` and `vq`.
- `file_compressor` compresses tables and images, on top of all these.
"""
