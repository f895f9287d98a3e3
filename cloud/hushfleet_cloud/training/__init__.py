"""Carrying a job's rounds. The Flower app itself is `hushfleet_cloud.server_app`."""
