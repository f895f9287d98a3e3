"""Federated training: what a device computes for a job, and what both ends agree on."""
