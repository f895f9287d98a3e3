"""A variational autoencoder that lengthens the life of a sensor network."""
