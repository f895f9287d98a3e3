import gc
import os
import secrets
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

import forks
import hushfleet  # noqa: F401  (it turns telemetry off)
from hushfleet_cloud.store import Store
from support import Fleet

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

# These take a minute or more. If one began last, the other workers would wait for it.
_SLOW_FILES = (
    "test_stored_fleet.py",
    "test_superlink.py",
    "test_field.py",
    "test_guides.py",
    "test_demo.py",
    "test_tuner.py",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in _SLOW_FILES)
    gc.freeze()  # so that no later collection walks the libraries that the tests have imported


@pytest.fixture(scope="session", autouse=True)
def first_weights_follow_from_the_seed_alone():
    """So that no test's accuracy depends on a job key's luck. Its value is the true function."""
    from hushfleet.ml import export

    real = export.drawing_from
    with mock.patch.object(export, "drawing_from", lambda seed, secret=b"": real(seed)):
        yield real


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    with forks.serving():
        yield


@pytest.fixture
def new_interpreters(monkeypatch):
    """Start each process as a user's machine would, and not as a fork."""
    monkeypatch.setattr(forks, "server", None)


@pytest.fixture
def fleet(tmp_path):
    """An owner and a running cloud, with nothing else."""
    with Fleet(tmp_path) as running:
        yield running


@pytest.fixture
def postgres():
    """The URL of a new, empty database."""
    if not (server := os.environ.get("HUSHFLEET_TEST_POSTGRES")):
        pytest.skip("needs PostgreSQL: run under .ci/with-postgres")
    name = f"test_{secrets.token_hex(6)}"
    with (
        Store(server)
        .database.engine.connect()
        .execution_options(isolation_level="AUTOCOMMIT") as admin
    ):
        admin.exec_driver_sql(f"CREATE DATABASE {name}")
        yield f"{server.rpartition('/')[0]}/{name}"
        admin.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")
