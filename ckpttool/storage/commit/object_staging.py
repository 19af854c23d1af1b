"""Output in an object store, which has no rename.

Files go straight to their keys. Those that make the output a checkpoint are held back, and appear in their order once
all else is there and checked. Until then a hidden journal in the destination says whose unfinished work it is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from ckpttool.core.errors import StorageError, UsageError
from ckpttool.storage.backends.object_store import Store, Upload, store_at
from ckpttool.storage.backends.objects import ObjectFile, ObjectFolder, object_at
from ckpttool.storage.commit.journal import JOB, JOURNAL, Job, Receipt, read_receipts
from ckpttool.storage.commit.sinks import Sink, Staging, leaves_work
from ckpttool.storage.files import File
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
        super().__init__(joined(destination))
        self.claim = claim
        self._store, self._journal = store_at(destination), joined(destination, JOURNAL)
        self._held: dict[str, _ObjectSink] = {}
        self._uploads: list[str] = []

    def _sink(self, relative: str, size: int, held: bool) -> Sink:
        sink = _ObjectSink(self._store, url := self._url(relative), size, held or not relative, self._ensure_ours)
        if held or not relative:
            self._held[relative] = sink
        if size > _IN_ONE_REQUEST:
            self._uploads.append(url)
        return sink

    def _ensure_ours(self) -> None:
        """A store has no lock. The later of two commands rewrites the journal, and then the earlier stops."""
        if self.claim and not ((now := self._store.stat(joined(self._journal, JOB))) and now.version == self.claim):
            raise StorageError(f"another ckpttool has taken over writing {self.destination}")

    def leave(self, receipt: Receipt) -> None:
        self._store.put(joined(self._journal, receipt.name), receipt.to_bytes())

    def supersede(self, path: str) -> None:
        self._store.remove([path])

    def job(self) -> Job | None:
        file = object_at(joined(self._journal, JOB))
        return Job.read(file if isinstance(file, File) else None)

    def begin(self, job: Job) -> None:
        earlier = self.job()
        if earlier == job:
            there = dict(ObjectFolder(self.destination).walk())
            receipts = read_receipts(ObjectFolder(self._journal).files.values())
            self.kept = {path: r for path, r in receipts.items() if _version(there.get(path)) == r.version}
            self._store.abort_uploads(self.destination, [self._url(path) for path in job.paths])
            self.claim = self._store.version_of(joined(self._journal, JOB))
            return
        if earlier:
            self.clear(earlier)
        if job.is_one_file:
            self._store.abort_uploads(self.destination, [self.destination])
        else:
            self.claim = self._store.put(joined(self._journal, JOB), job.to_bytes())

    def commit(self, job: Job | None) -> None:
        order = [path for path in (job.paths if job else self._held) if path in self._held]
        if job and order != [""]:
            self._ensure_as_written(job)
        for path in order:
            self._held[path].publish()
        if self._uploads:  # a request to begin one, repeated, may have begun two
            self._store.abort_uploads(self.destination, self._uploads)
        if order != [""]:
            with suppress(StorageError):  # the output is whole, also where deleting is not allowed
                self._remove_journal()

    def _ensure_as_written(self, job: Job) -> None:
        """A store has no lock, so see that nobody else has written here in the meantime."""
        there = dict(ObjectFolder(self.destination).walk())
        meddled = [path for path, receipt in self.finished.items() if _version(there.get(path)) != receipt.version]
        if meddled or self.job() != job:
            what = self._url(meddled[0] if meddled else JOURNAL)
            raise StorageError(f"{what} changed after it was written; is another ckpttool writing there?")

    def clear(self, job: Job) -> None:
        """Only what that job wrote. Markers go first, and the journal last."""
        there = dict(ObjectFolder(self.destination).walk())
        self._store.abort_uploads(self.destination, [self._url(path) for path in job.paths])
        self._store.remove([self._url(path) for path in reversed(job.paths) if path in there])
        self._remove_journal()

    def _remove_journal(self) -> None:
        self._store.remove([file.path for name, file in ObjectFolder(self._journal).files.items() if name != JOB])
        self._store.remove([joined(self._journal, JOB)])

    def _url(self, relative: str) -> str:
        return joined(self.destination, relative)


def _version(file: File | None) -> str | None:
    return file.version if isinstance(file, ObjectFile) else None


def ensure_vacant_url(destination: str, force: bool) -> None:
    """Vacant, or holding nothing but unfinished work of ckpttool's."""
    if force:
        raise UsageError(f"--force cannot replace {destination} in one step, as an object store has no rename")
    if (entry := object_at(destination)) is None:
        return
    if not isinstance(entry, File):
        there, earlier = {path for path, _ in entry.walk()}, ObjectStaging(destination).job()
        if not there or (earlier and there <= set(earlier.paths[:-1])):
            return
    raise UsageError(f"{destination} already exists; delete it, or name another place")


@contextmanager
def staged_objects(destination: str, force: bool, job: Job | None) -> Iterator[Staging]:
    ensure_vacant_url(destination, force)
    staging = ObjectStaging(destination)
    if job:
        staging.begin(job)
    try:
        with closing(staging):
            yield staging
            staging.commit(job)
    except BaseException as error:
        if job and not job.is_one_file and not leaves_work(error):
            with suppress(StorageError):
                if staging.job() == job:
                    staging.clear(job)
        raise
