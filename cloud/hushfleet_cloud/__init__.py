"""The cloud service. It stores and computes on ciphertext, and can decrypt none of it."""

import hushfleet  # noqa: F401  (it turns telemetry off, and must come before the libraries)
