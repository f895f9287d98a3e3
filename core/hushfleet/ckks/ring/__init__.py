"""The polynomial ring: its checked parameters, SEAL's arithmetic, and packing its numbers."""
