"""Metaheuristics, and the tuner that chooses CKKS parameters with them."""

import hushfleet  # noqa: F401  (it turns telemetry off, and must come before the libraries)
