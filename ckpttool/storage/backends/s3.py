"""Calls S3 directly, to read one version of an object, list whole trees, and send parts side by side.

s3fs finds the credentials and holds the connections. Its retries and botocore's are turned off in favour of
`Store.attempt`, as three layers of them would multiply.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import aiohttp
import fsspec.asyn
import fsspec.config
import s3fs
from botocore import exceptions as boto

from ckpttool.core.errors import StorageError, UnsupportedError
from ckpttool.storage.backends.base import DeniedError
from ckpttool.storage.backends.object_store import Listing, Stat, Store, Upload, whole
from ckpttool.storage.lookahead import AT_ONCE

SMALLEST_PART, LARGEST_PART, MOST_PARTS = 8 << 20, 5 << 30, 10_000
_PARTS_IN_FLIGHT, _CONNECTIONS = 4, AT_ONCE
_PASSING_CODES = {"SlowDown", "RequestTimeout", "InternalError", "Throttling", "IncompleteBody", "BadDigest"}
_DROPPED = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, aiohttp.ClientError)
_CREDENTIALS = (
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; for a public bucket, set FSSPEC_S3_ANON=true"
)


def part_size(size: int) -> int:
    """Returns whole MiB, as few as S3's count of parts allows, since each part is held in memory."""
    needed = -(-size // (MOST_PARTS << 20)) << 20
    if needed > LARGEST_PART:
        raise UnsupportedError(f"a file of {size} bytes is more than S3 takes")
    return max(SMALLEST_PART, needed)


class S3Store(Store):
    def __init__(self, system: Any) -> None:
        super().__init__(system)
        self.senders = ThreadPoolExecutor(_PARTS_IN_FLIGHT)
        self.room = threading.Semaphore(_PARTS_IN_FLIGHT)

    @staticmethod
    def connected() -> S3Store:
        theirs = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        config = {"max_pool_connections": _CONNECTIONS, "read_timeout": 60, **theirs}
        config["retries"] = {"total_max_attempts": 1}
        system = s3fs.S3FileSystem(config_kwargs=config, skip_instance_cache=True)
        system.retries = 1
        with suppress(Exception):  # threads would each make a session; a failure shows again at the first call
            system.connect()
        return S3Store(system)

    def call(self, action: str, url: str, method: str, **arguments: Any) -> Any:
        bucket, _ = _split(url)
        request = partial(self.system.call_s3, method, self.system.req_kw, Bucket=bucket, **arguments)
        return self.attempt(action, url, request)

    def stat(self, url: str) -> Stat | None:
        if key := _split(url)[1]:
            with suppress(FileNotFoundError), self._telling_absence(url):
                head = self.call("read", url, "head_object", Key=key)
                return _stat(head["ContentLength"], head)
        return None

    @contextmanager
    def _telling_absence(self, url: str) -> Iterator[None]:
        """Tells absence from denial by a listing. S3 denies a missing key to a role that may not list the bucket."""
        try:
            yield
        except DeniedError:
            if self._is_listed_as_absent(url):
                raise FileNotFoundError(url) from None
            raise

    def _is_listed_as_absent(self, url: str) -> bool:
        key = _split(url)[1]
        for prefix in (key, key + "/"):  # a role for `team/*` may list only the second, and `team` is its folder
            with suppress(DeniedError):
                page = self.call("list", url, "list_objects_v2", Prefix=prefix, MaxKeys=1)
                return all(entry["Key"] != key for entry in page.get("Contents", ()))
        return False

    def listing(self, url: str) -> Listing:
        """Lists a whole tree if it fits one page, which costs one request. Of a larger one, it lists only the top."""
        prefix = key + "/" if (key := _split(url)[1]) else ""
        try:
            pages = [self.call("list", url, "list_objects_v2", Prefix=prefix)]
            if pages[0].get("IsTruncated"):
                pages = list(self._pages(url, prefix))
        except FileNotFoundError:
            return {}
        found: Listing = {
            entry["Key"][len(prefix) :]: _stat(entry["Size"], entry)
            for page in pages
            for entry in page.get("Contents", ())
            if not entry["Key"].endswith("/")  # consoles make these to show an empty folder
        }
        folders = (entry["Prefix"][len(prefix) : -1] for page in pages for entry in page.get("CommonPrefixes", ()))
        return found | dict.fromkeys(filter(None, folders))

    def _pages(self, url: str, prefix: str) -> Iterator[Any]:
        position: dict[str, str] = {}
        while True:
            yield (page := self.call("list", url, "list_objects_v2", Prefix=prefix, Delimiter="/", **position))
            if not page.get("IsTruncated"):
                return
            position = {"ContinuationToken": page["NextContinuationToken"]}

    def read(self, url: str, start: int, stop: int, version: str) -> bytes:
        bucket, key = _split(url)

        async def body(response: Any) -> bytes:
            try:
                if response.get("ETag", version).strip('"') != version:
                    raise FileNotFoundError(url)
                return whole(await response["Body"].read(), stop - start)
            finally:
                response["Body"].close()

        def get() -> bytes:
            wanted = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}"}
            response = self.system.call_s3("get_object", self.system.req_kw, **wanted)
            return bytes(fsspec.asyn.sync(self.system.loop, body, response))

        with self._telling_absence(url):
            return self.attempt("read", url, get)

    def put(self, url: str, data: bytes) -> str:
        return _version(self.call("write", url, "put_object", Key=_split(url)[1], Body=data))

    def upload(self, url: str, size: int) -> Upload:
        return _Multipart(self, url, size)

    def remove(self, urls: Iterable[str]) -> None:
        def remove(url: str) -> None:
            with suppress(FileNotFoundError):
                self.call("remove", url, "delete_object", Key=_split(url)[1])

        list(self.senders.map(remove, urls))

    def abort_uploads(self, prefix: str, urls: Collection[str]) -> None:
        keys, position = {_split(url)[1] for url in urls}, {"Prefix": _split(prefix)[1]}
        with suppress(StorageError, FileNotFoundError):  # many roles may write, and may not list uploads
            while True:
                page = self.call("list", prefix, "list_multipart_uploads", **position)
                for begun in (upload for upload in page.get("Uploads", ()) if upload["Key"] in keys):
                    self.call("remove", prefix, "abort_multipart_upload", Key=begun["Key"], UploadId=begun["UploadId"])
                if not page.get("IsTruncated"):
                    return
                position |= {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}

    def may_pass(self, error: Exception) -> bool:
        if answer := _answer(error):
            status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return status in (408, 429, 500, 502, 503, 504) or answer["Error"].get("Code") in _PASSING_CODES
        return isinstance(error, (*_DROPPED, asyncio.TimeoutError)) or super().may_pass(error)

    def explained(self, error: Exception) -> str:
        text = super().explained(error)
        if isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError):
            return f"no credentials were found; {_CREDENTIALS}"
        if isinstance(error, PermissionError):
            return f"the store refuses these credentials ({text}); {_CREDENTIALS}"
        if isinstance(error, boto.ConnectionError):
            return f"{text}; check the network and AWS_ENDPOINT_URL"
        return text


class _Multipart:
    def __init__(self, store: S3Store, url: str, size: int) -> None:
        self._store, self._url, self._size, self._part_size = store, url, size, part_size(size)
        self._call = partial(store.call, "write", url, Key=_split(url)[1])
        self._id: str | None = self._call("create_multipart_upload")["UploadId"]
        self._part = bytearray()
        self._sent: list[Future[dict[str, Any]]] = []
        self._written, self._failure = 0, list[BaseException]()

    def write(self, data: memoryview) -> None:
        while len(data):
            taken = data[: self._part_size - len(self._part)]
            self._part += taken
            data, self._written = data[len(taken) :], self._written + len(taken)
            if len(self._part) == self._part_size or self._written == self._size:
                self._store.room.acquire()
                self._sent.append(self._store.senders.submit(self._send, len(self._sent) + 1, self._part))
                self._part = bytearray()
        if self._failure:
            raise self._failure[0]

    def _send(self, number: int, part: bytearray) -> dict[str, Any]:
        try:
            answer = self._call("upload_part", UploadId=self._id, PartNumber=number, Body=part)
        except BaseException as error:
            self._failure.append(error)
            raise
        finally:
            self._store.room.release()
        return {"PartNumber": number, "ETag": answer["ETag"]}

    def publish(self) -> str:
        parts = {"Parts": [part.result() for part in self._sent]}
        try:
            version = _version(self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload=parts))
        except StorageError as error:
            # If only the answer was lost, the second attempt finds the upload gone and the object there.
            is_gone = _answer(error.__cause__).get("Error", {}).get("Code") == "NoSuchUpload"
            if not is_gone or not (stat := self._store.stat(self._url)) or stat.size != self._size:
                raise
            version = stat.version
        self._id = None
        return version

    def abort(self) -> None:
        wait(self._sent)  # a part that arrives after the abort would be kept, and billed
        if self._id is not None:
            with suppress(StorageError):
                self._call("abort_multipart_upload", UploadId=self._id)
        self._id, self._part = None, bytearray()


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


def _version(answer: Any) -> str:
    return str(answer.get("ETag", "")).strip('"')


def _stat(size: int, answer: Any) -> Stat:
    """Keeps whole seconds, as a listing may tell the time more finely than a `HEAD` does."""
    return Stat(size, int(answer["LastModified"].timestamp()) * 10**9, _version(answer))


def _answer(error: BaseException | None) -> Any:
    """Returns what the store said, which s3fs has turned into an `OSError`."""
    causes = (error, error and error.__cause__)
    return next((cause.response for cause in causes if isinstance(cause, boto.ClientError)), {})
