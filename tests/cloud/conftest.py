import pytest


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """An empty store of each kind."""
    return request.getfixturevalue("postgres") if request.param == "postgres" else tmp_path / "data"
