"""The agent that runs on each device. Readings go through sources, inference and uplink in turn."""

import hushfleet  # noqa: F401  (it turns telemetry off, and must come before the libraries)
