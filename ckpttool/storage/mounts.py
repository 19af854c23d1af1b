"""Tells what the kind of a mounted file system says about its files."""

from __future__ import annotations

import os
from functools import lru_cache

_MOUNTS = "/proc/self/mountinfo"
_WITHOUT_OWN_INODES = {b"fuse", b"fuseblk", b"cifs", b"smb3", b"vfat", b"exfat"}
_BUCKETS = {b"gcsfuse", b"mountpoint-s3", b"s3fs", b"blobfuse", b"blobfuse2", b"rclone"}


@lru_cache(maxsize=64)
def makes_up_inodes(device: int) -> bool:
    """Tells whether an untouched file can get another inode number or change time, once it drops out of a cache."""
    return any(kind.partition(b".")[0] in _WITHOUT_OWN_INODES for kind, _ in _mounted(device))


def is_bucket(folder: str) -> bool:
    """Tells whether it is on a mounted bucket, where renaming a folder may fail, or move its files one by one."""
    mounts = _mounted(os.stat(folder).st_dev)
    return any(kind.startswith(b"fuse") and {kind.partition(b".")[2], source} & _BUCKETS for kind, source in mounts)


def _mounted(device: int) -> list[tuple[bytes, bytes]]:
    """Returns the kind and the source of each mount of a device."""
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    try:
        with open(_MOUNTS, "rb") as mounts:
            rows = [line.split() for line in mounts]
    except OSError:
        return []
    return [(row[(at := row.index(b"-")) + 1], row[at + 2]) for row in rows if row[2] == number]
