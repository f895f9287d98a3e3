"""From a PyTorch module to a plan: `tracing` makes a circuit, and `planning` lays it out."""
