import shutil

import pytest

from deployment import download, pip
from support import ROOT


@pytest.fixture(scope="session")
def kept(request):
    """A folder for downloads, which later runs use again. `pytest --cache-clear` empties it."""
    return request.config.cache.mkdir("deploy")


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def add_wheels(kept):
    """A function that lets a root's pip install some roles' libraries with no network."""

    def add(root, *roles):
        for role in roles:
            download(ROOT / "deploy" / role / "requirements.txt", kept / "wheels")
        pip("download", "--dest", kept / "wheels", "hatchling")
        shutil.copytree(kept / "wheels", root / "wheels")
        (root / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")

    return add
