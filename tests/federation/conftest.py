import pytest

from hushfleet.access.bundles import Address, DeviceBundle
from hushfleet_owner import members
from hushfleet_owner.folder import Owner
from support import POLICY


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    """An owner, and the credentials of seven devices."""
    folder = tmp_path_factory.mktemp("keys")
    owner = Owner.create(folder / "owner", Address("127.0.0.1", 1), folder / "cloud.bundle")
    for n in range(7):
        members.enroll(owner, f"pi{n}", POLICY, None, folder / f"{n}.bundle")
    return owner, [DeviceBundle.load(folder / f"{n}.bundle").credentials for n in range(7)]
