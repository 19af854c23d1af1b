"""What the kind of a mounted file system says about its files."""

from __future__ import annotations

import os
from functools import lru_cache

_MOUNTS = "/proc/self/mountinfo"
_WITHOUT_OWN_INODES = {b"fuse", b"fuseblk", b"cifs", b"smb3", b"vfat", b"exfat"}


@lru_cache(maxsize=64)
def makes_up_inodes(device: int) -> bool:
    """Then a file that nobody touched can get another inode number or change time, once it drops out of a cache."""
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    try:
        with open(_MOUNTS, "rb") as mounts:
            rows = [line.split() for line in mounts]
    except OSError:
        return False
    kinds = (row[row.index(b"-") + 1] for row in rows if row[2] == number)
    return any(kind.partition(b".")[0] in _WITHOUT_OWN_INODES for kind in kinds)
