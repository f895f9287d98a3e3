"""The fleet's public-key infrastructure: signatures, certificates and credentials."""
