"""Secure aggregation: a server adds up its devices' vectors, and learns neither one nor their sum.

`protocol` has the messages, `masking` the arithmetic that hides each vector, and `padding` what
hides and authenticates the sum. `participant` is a device's end, and `aggregator` the server's.
The caller carries the messages between them.
"""
