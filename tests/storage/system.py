"""The system calls below the product, recorded, and failed on request."""

import errno
import fcntl
import os
import pickle
import sys
import traceback
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
from safetensors.numpy import save_file

from ckpttool.storage.backends import disk

_LOOKS = ("open", "close", "stat", "lstat", "fstat", "statvfs", "listdir", "scandir", "preadv")
_CHANGES = ("write", "fsync", "fchmod", "mkdir", "rename", "link", "unlink", "rmdir")
KILLED = 137


@dataclass(frozen=True)
class Call:
    name: str
    paths: tuple[str, ...]
    caller: str
    """The innermost module of the product."""

    @property
    def changes(self):
        return self.name in (*_CHANGES, "create", "exchange")


class System:
    """`before(number, call)` may raise. If it returns a length, a read or a write moves only that many bytes."""

    def __init__(self, root, before=lambda number, call: None, exchanges=True, locks=True):
        self.root, self.before, self.calls = str(root), before, []
        self._exchanges, self._locks = exchanges, locks
        self._open, self._busy = {}, False

    @contextmanager
    def installed(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", lambda descriptor: None)  # no test cuts the power; they look at the order
            if not self._locks:
                patch.setattr(fcntl, "flock", lambda *_: fail(errno.ENOSYS))
            for name in (*_LOOKS, *_CHANGES):
                patch.setattr(os, name, self._watched(name, getattr(os, name)))
            patch.setattr(fcntl, "flock", self._watched("flock", fcntl.flock))
            patch.setattr(disk, "exchange", self._watched("exchange", disk.exchange) if self._exchanges else _cannot)
            # It asks about each part of each path again and again, and takes any error for "no link".
            patch.setattr(os.path, "realpath", self._unwatched(os.path.realpath))
            yield self

    def _unwatched(self, function):
        def call(*arguments, **options):
            busy, self._busy = self._busy, True
            try:
                return function(*arguments, **options)
            finally:
                self._busy = busy

        return call

    def _path(self, argument, folder):
        if isinstance(argument, int):
            return self._open.get(argument, "")
        return os.path.join(self._open.get(folder, ""), os.fspath(argument))

    def _watched(self, name, function):
        def watched(*arguments, **options):
            named = arguments[: 2 if name in ("rename", "link", "exchange") else 1]
            paths = tuple(self._path(argument, options.get("dir_fd")) for argument in named)
            if self._busy or not paths or not paths[0].startswith(self.root):
                return function(*arguments, **options)
            creates = name == "open" and arguments[1] & (os.O_WRONLY | os.O_RDWR)
            self.calls.append(call := Call("create" if creates else name, paths, _caller()))
            if name == "close":  # the descriptor is gone, whatever `close` answers
                del self._open[arguments[0]]
                function(*arguments)
            length = self._unwatched(self.before)(len(self.calls) - 1, call)
            if length:
                data = arguments[1][:length] if name == "write" else [arguments[1][0][:length]]
                arguments = (arguments[0], data, *arguments[2:])
            result = None if name == "close" else function(*arguments, **options)
            if name == "open":
                self._open[result] = paths[0]
            return result

        return watched


def _cannot(first, second):
    """As on NFS and Lustre."""
    return False


def _caller():
    frame = sys._getframe()
    while frame and not frame.f_globals["__name__"].startswith("ckpttool."):
        frame = frame.f_back
    return frame.f_globals["__name__"] if frame else ""


def tiny_model(path, width=100):
    """Few tensors make few calls, and a sweep runs the whole command once for each."""
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({"proj.weight": np.arange(1, 6 * width + 1, dtype=np.float32).reshape(6, width)}, path)
    return path


def fail(number):
    raise OSError(number, os.strerror(number))


def in_child(function):
    """The function's result, from a forked process; or that process's exit status, if it did not get to the end."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            with open(writing, "wb") as pipe:
                pickle.dump(function(), pipe)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        os._exit(70)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return status or pickle.loads(answer)


def tree(root):
    """All that is below a folder: a file's bytes, a link's text, and None for a folder."""
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (os.path.join(folder, name) for name in (*folders, *files)):
            if os.path.islink(path) or os.path.isdir(path):
                content = os.readlink(path) if os.path.islink(path) else None
            else:
                with open(path, "rb") as file:
                    content = file.read()
            found[path[len(str(root)) + 1 :]] = content
    return found


def visible(found):
    """Without the product's unfinished work."""
    hidden = (".ckpttool-partial", ".ckpttool-replaced", ".ckpttool-pruned")
    return {path: content for path, content in found.items() if not any(mark in path for mark in hidden)}
