import os
import shutil
from unittest import mock

import pytest

from servers import S3_KEYS, Minio


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """An empty store of each kind."""
    return request.getfixturevalue("postgres") if request.param == "postgres" else tmp_path / "data"


@pytest.fixture(scope="session")
def minio():
    if not shutil.which("minio"):
        pytest.skip("needs MinIO: run .ci/install")
    with mock.patch.dict(os.environ, S3_KEYS), Minio() as server:
        yield server
