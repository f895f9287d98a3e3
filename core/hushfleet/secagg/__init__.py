"""Secure aggregation: a server learns the sum of its devices' vectors, and no single one.

`protocol` has the messages and `masking` the arithmetic. `participant` is a device's end, and
`aggregator` the server's. The caller carries the messages between them.
"""
