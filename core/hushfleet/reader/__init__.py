"""Fetching results from the cloud, and decrypting them on the reader's own machine."""
