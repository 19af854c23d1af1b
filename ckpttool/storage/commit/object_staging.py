"""Stages output in an object store, which has no rename.

Files go straight to their keys. Those that make the output a checkpoint are held back, and appear in their order once
all else is there and checked. Until then a hidden journal in the destination says whose unfinished work it is.
"""

from __future__ import annotations

from collections.abc import Callable

from ckpttool.core.errors import UsageError
from ckpttool.storage.backends.base import File
from ckpttool.storage.backends.object_store import Store, Upload
from ckpttool.storage.backends.objects import OBJECTS, store_at
from ckpttool.storage.commit.journal import JOB, JOURNAL, Job, encoded
from ckpttool.storage.commit.sinks import Sink, Staging, below, overwritten, taken_over
from ckpttool.storage.urls import joined

_IN_ONE_REQUEST = 8 << 20


class _ObjectSink:
    def __init__(self, store: Store, url: str, size: int, held: bool, ensure_ours: Callable[[], None]) -> None:
        self._store, self._url, self._held, self._ensure_ours = store, url, held, ensure_ours
        self._upload: Upload | None = store.upload(url, size) if size > _IN_ONE_REQUEST else None
        self._small = bytearray()
        self.version = ""

    def write(self, data: memoryview) -> None:
        if self._upload:
            self._upload.write(data)
        else:
            self._small += data

    def finish(self) -> None:
        if not self._held:
            self.publish()

    def publish(self) -> None:
        self._ensure_ours()
        self.version = self._upload.publish() if self._upload else self._store.put(self._url, bytes(self._small))
        self._upload, self._small = None, bytearray()

    def close(self) -> None:
        if self._upload:
            self._upload.abort()


class ObjectStaging(Staging):
    in_place = True

    def __init__(self, destination: str, claim: str = "") -> None:
        """The claim is the version of the journal's job. Output that is one file has no journal, and so no claim."""
        super().__init__(OBJECTS, url := joined(destination), url, joined(url, JOURNAL), claim)
        self._store = store_at(url)
        self._held: dict[str, _ObjectSink] = {}
        self._uploads: list[str] = []

    def ensure_vacant(self, force: bool) -> None:
        """Accepts a destination that is vacant, or that holds nothing but unfinished work of ckpttool's."""
        if force:
            raise UsageError(f"--force cannot replace {self.destination} in one step, as an object store has no rename")
        if (entry := OBJECTS.entry(self.destination)) is None:
            return
        if not isinstance(entry, File):
            there, earlier = {path for path, _ in entry.walk()}, self.job()
            if not there or (earlier and there <= set(earlier.paths[:-1])):
                return
        raise UsageError(f"{self.destination} already exists; delete it, or name another place")

    def _begin(self, job: Job) -> None:
        earlier = self.job()
        if earlier == job:
            self.kept = self._untouched()
            self._abort_uploads(job)
            self.claim = self._store.version_of(self._in_journal(JOB))
            return
        if earlier:
            self._clear(earlier)
        if job.is_one_file:
            self._abort_uploads(job)
        else:
            self.claim = self._store.put(self._in_journal(JOB), encoded(job))

    def _sink(self, relative: str, size: int, held: bool) -> Sink:
        sink = _ObjectSink(self._store, url := joined(self.output, relative), size, held, self._ensure_ours)
        if held:
            self._held[relative] = sink
        if size > _IN_ONE_REQUEST:
            self._uploads.append(url)
        return sink

    def _ensure_ours(self) -> None:
        """Stops the earlier of two commands, once the later has rewritten the journal. A store has no lock."""
        if self.claim and not ((now := self._store.stat(self._in_journal(JOB))) and now.version == self.claim):
            raise taken_over(self.destination)

    def _commit(self, job: Job) -> None:
        if not job.is_one_file:
            self._ensure_as_written(self._versions())
            if self.job() != job:
                raise overwritten(self._journal)
        OBJECTS.remove(self.superseded)
        for path in filter(self._held.__contains__, job.paths):
            self._held[path].publish()
        if self._uploads:  # a request to begin one, repeated, may have begun two
            self._store.abort_uploads(self.output, self._uploads)

    def _abort(self, job: Job, keep_work: bool) -> None:
        if self.claim and not keep_work and self.job() == job:
            self.kept = {}
            self._clear(job)

    def _clean_up(self) -> None:
        if self.claim:
            self._remove_journal()

    def _clear(self, job: Job) -> None:
        self._abort_uploads(job)
        self._remove_files(job)
        self._remove_journal()

    def _abort_uploads(self, job: Job) -> None:
        self._store.abort_uploads(self.output, [below(self.output, path) for path in job.paths])

    def _remove_journal(self) -> None:
        OBJECTS.remove(file.path for name, file in OBJECTS.folder(self._journal).files.items() if name != JOB)
        OBJECTS.remove([self._in_journal(JOB)])
