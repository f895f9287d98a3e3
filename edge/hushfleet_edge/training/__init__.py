"""Taking part in a job. The Flower app itself is `hushfleet_edge.client_app`."""
