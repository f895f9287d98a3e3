"""ACC-DTCN, hybrid encryption (OHEM) and the ladybug optimizer (ELBOA)."""
