"""The device's link to the cloud: records are sealed, queued and delivered."""
