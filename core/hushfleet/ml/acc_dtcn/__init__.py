"""ACC-DTCN, the default model: a temporal convolutional network with an autoencoder."""
