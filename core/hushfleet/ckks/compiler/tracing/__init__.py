"""From a PyTorch module to a circuit of affine maps and products."""
