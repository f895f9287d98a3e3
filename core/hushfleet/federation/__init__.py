"""What both ends of federated training share."""
