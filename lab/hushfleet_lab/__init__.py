"""The papers' experiments. Their ciphers are unsafe, and the service cannot import them."""

import hushfleet  # noqa: F401  (it turns telemetry off, and must come before the libraries)
