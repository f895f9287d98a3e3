"""Computing on ciphertext: the worker processes, and daily sums."""
