"""Gives a plain install the dependencies of every role, so that it can run the demo."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class EveryRole(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        project = tomllib.loads(Path(self.root, "pyproject.toml").read_text(encoding="utf-8"))
        entries = (entry for group in project["dependency-groups"].values() for entry in group)
        # An entry that is not a string only includes another group.
        metadata["dependencies"] = sorted({entry for entry in entries if isinstance(entry, str)})
