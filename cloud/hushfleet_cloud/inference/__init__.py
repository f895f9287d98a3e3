"""Computing on ciphertext, in worker processes."""
