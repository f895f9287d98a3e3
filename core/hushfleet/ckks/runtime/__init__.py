"""The side that has no secret key: it runs plans on requests."""
