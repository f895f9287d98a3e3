import pytest

from support import Fleet


@pytest.fixture(scope="session")
def clinic(tmp_path_factory):
    """A cloud with a release and a reader. Each test enrols devices under names of its own."""
    with Fleet(tmp_path_factory.mktemp("clinic")) as fleet:
        fleet.release = fleet.release_untrained()
        fleet.physio = fleet.grant("physio", "role:physio", "site:test")
        yield fleet
