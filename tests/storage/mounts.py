"""A folder on a disk that behaves as a mounted bucket does, after each project's `semantics` page."""

import errno
import fcntl
import os
from contextlib import contextmanager

import pytest

from ckpttool.storage.backends import disk
from tests.storage.system import fail


class Mount:
    """What the two have in common: no hard links, no exchange, no locks and no modes."""

    def __init__(self, root):
        self.root = os.path.join(root, "")

    @contextmanager
    def installed(self):
        with pytest.MonkeyPatch.context() as patch:
            for name in ("rename", "link", "open", "write", "fsync", "close", "unlink", "rmdir", "mkdir"):
                if own := getattr(self, name, None):
                    patch.setattr(os, name, self._inside(own, getattr(os, name)))
            patch.setattr(disk, "exchange", lambda first, second: False)
            patch.setattr(fcntl, "flock", lambda *_: fail(errno.ENOSYS))
            yield self

    def _inside(self, own, real):
        def call(first, *rest, **options):
            path = _path_of(first) if isinstance(first, int) else os.fspath(first)
            if options.get("dir_fd") is not None:
                path = os.path.join(_path_of(options["dir_fd"]), path)
            if not (isinstance(path, str) and path.startswith(self.root)):
                return real(first, *rest, **options)
            return own(lambda: real(first, *rest, **options), path, *rest)

        return call

    def link(self, real, path, new):
        fail(errno.ENOSYS)


class Gcsfuse(Mount):
    """A flat bucket. A folder is renamed only if it holds no more objects than `--rename-dir-limit`, which is 0."""

    def rename(self, real, path, new):
        return fail(errno.EMFILE) if os.path.isdir(path) and os.listdir(path) else real()


class Mountpoint(Mount):
    """Nothing is renamed, and a file is written once. A folder that has had a file goes with its last one."""

    def __init__(self, root, deletes=True, overwrites=True):
        super().__init__(root)
        self._deletes, self._overwrites, self._rmdir = deletes, overwrites, os.rmdir
        self._writing, self._uploaded = set(), set()

    def rename(self, real, path, new):
        fail(errno.ENOSYS)

    def open(self, real, path, flags, *mode):
        if not flags & (os.O_WRONLY | os.O_RDWR):
            return real()
        if os.path.exists(path) and not flags & os.O_EXCL:
            is_open = path in map(_path_of, os.listdir("/proc/self/fd"))
            if is_open or not (self._overwrites and flags & os.O_TRUNC):
                fail(errno.EPERM)
        descriptor = real()
        self._writing.add(path)
        self._uploaded.discard(path)
        return descriptor

    def write(self, real, path, data):
        return fail(errno.EBADF) if path in self._uploaded else real()

    def fsync(self, real, path):
        if os.path.isdir(path):
            fail(errno.ENOSYS)
        self._uploaded.add(path)

    def close(self, real, path):
        real()
        if path in self._writing:
            self._writing.remove(path)
            modified = os.stat(path).st_mtime_ns // 1000 * 1000  # it becomes the object's, which is coarser
            os.utime(path, ns=(modified, modified))

    def unlink(self, real, path):
        if os.path.exists(path) and (path in self._writing or not self._deletes):
            fail(errno.EPERM)
        real()
        while (path := os.path.dirname(path)).startswith(self.root) and not os.listdir(path):
            self._rmdir(path)


def _path_of(descriptor):
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return ""
