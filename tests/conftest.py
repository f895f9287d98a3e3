import pytest
from hypothesis import HealthCheck, settings

import hushfleet  # noqa: F401  (it turns telemetry off)
from support import Fleet

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.fixture
def fleet(tmp_path):
    """An owner and a running cloud, with nothing else."""
    with Fleet(tmp_path) as running:
        yield running
