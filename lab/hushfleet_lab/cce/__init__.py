"""Combined compression and encryption (CCE) of a line of sensors, by an autoencoder."""
