"""Reads and writes the note that `prune --component` leaves, so that what it removed is not taken for damage."""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress

from ckpttool.containers.seal import PARITY, SEAL
from ckpttool.containers.text import read_json
from ckpttool.core.errors import DamagedError
from ckpttool.storage.files import Folder

NOTE = "ckpttool-pruned.json"
SOURCES = "ckpttool-average.json"
OUR_FILES = (SEAL, PARITY, NOTE, SOURCES)
"""How the names of the files end that ckpttool adds to a save. They are no part of it."""


def pruned_from(home: Folder) -> frozenset[str]:
    """Returns the names of the removed components, and the paths of their files, all relative to the save."""
    with suppress(DamagedError, LookupError, TypeError):  # a broken note excuses nothing
        return frozenset(map(str, read_json(home.files[NOTE])["removed"]))
    return frozenset()


def note_of(removed: Iterable[str]) -> bytes:
    return json.dumps({"removed": sorted(removed)}, indent=2).encode()
