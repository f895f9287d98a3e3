"""Models and how they learn on one machine: training, privacy, metrics and export."""
