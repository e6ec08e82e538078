"""Where a model or an adapter is kept, and how a shared checkpoint may speak of that place."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...checkpoints import folder

_IN_HUB_CACHE = re.compile(r"/models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})$")


@dataclass(frozen=True)
class Files:
    """A folder, or a repository on the hub."""

    name: str
    source: str  # the same, or its stand-in in plain UTF-8
    revision: str | None

    def find(self, file: str) -> Path | None:
        return folder.find_file(self.source, file, revision=self.revision)

    @property
    def has_tokenizer(self) -> bool:
        return any(map(self.find, ("tokenizer_config.json", "tokenizer.json")))

    @property
    def label(self) -> str:
        """It names no local path, because checkpoints get shared."""
        if Path(self.name).is_dir():
            return self.hub_name or Path(self.name).resolve().name
        return folder.label(self.name, self.revision)

    @property
    def hub_name(self) -> str | None:
        """A folder has one if it lies in the hub's cache."""
        if not Path(self.name).is_dir():
            return self.name
        found = _IN_HUB_CACHE.search(Path(self.name).resolve().as_posix())
        return found["name"].replace("--", "/") if found else None

    @property
    def path(self) -> Path:
        """The folder, which for a repository is its snapshot in the hub's cache."""
        if Path(self.name).is_dir():
            return Path(self.name)
        config = self.find(folder.CONFIG) or self.find(folder.ADAPTER)
        return config.parent if config else Path(self.name)

    @property
    def commit(self) -> str | None:
        """On the hub, where a branch moves on."""
        found = _IN_HUB_CACHE.search(self.path.resolve().as_posix())
        return found["commit"] if found else None

    @property
    def argument(self) -> str:
        return self.hub_name or shareable(self.name)


@contextlib.contextmanager
def open_files(name: str | os.PathLike[str], revision: str | None = None) -> Iterator[Files]:
    name = os.path.expanduser(name)
    with folder.as_plain_utf8(name) as source:
        yield Files(name, source, revision)


def shareable(name: str) -> str:
    """A path from the working folder, or its last part alone if it leads out of that."""
    path, here = Path(os.path.abspath(name)), Path.cwd()
    return path.relative_to(here).as_posix() if path.is_relative_to(here) else path.name
