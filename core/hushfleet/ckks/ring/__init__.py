"""The polynomial ring: its checked parameters, SEAL's NTTs, and packing its numbers."""
