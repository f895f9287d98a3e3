"""ACC-DTCN, its autoencoder, and how they learn. Only `settings` loads without torch."""
