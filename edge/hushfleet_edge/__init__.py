"""The agent that runs on each device: sensor -> sensing -> sealing -> outbox -> uplink."""

import hushfleet  # noqa: F401  (it turns telemetry off, and must come before the libraries)
