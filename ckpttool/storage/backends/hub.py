"""Reads models on the Hugging Face Hub, through its own client: `hf://org/model`, or `hf://org/model@revision/path`.

A file's version is the commit that listed it, and it is read from that commit. So a push cannot mix two models.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple, NoReturn
from urllib.parse import quote, unquote

from huggingface_hub import HfApi, constants, errors, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from ckpttool.core.errors import NotACheckpointError, StorageError, UsageError
from ckpttool.storage.backends.object_store import Listing, Stat, Store, whole

_URL = re.compile(r"hf://(?:(dataset)s/)?([^/@]+/[^/@]+)(?:@(refs/pr/\d+|[^/]+))?(?:/(.*))?")
_MAY_PASS = (408, 429, 500, 502, 503, 504)
_PARTIAL_CONTENT, _WAIT = 206, constants.HF_HUB_DOWNLOAD_TIMEOUT


class _Address(NamedTuple):
    kind: str | None
    repository: str
    revision: str | None
    path: str

    @staticmethod
    def of(url: str) -> _Address | None:
        """Returns None for what lies above a repository."""
        match = _URL.fullmatch(url)
        return match and _Address(match[1], match[2], match[3] and unquote(match[3]), match[4] or "")


class HubStore(Store):
    def __init__(self) -> None:
        super().__init__(HfApi())
        self._commits: dict[tuple[str, str], dict[str, Stat]] = {}

    def stat(self, url: str) -> Stat | None:
        return self._files(url, address).get(address.path) if (address := _Address.of(url)) and address.path else None

    def listing(self, url: str) -> Listing:
        if not (address := _Address.of(url)):
            return {}
        prefix, files = address.path and f"{address.path}/", self._files(url, address)
        return {path.removeprefix(prefix): stat for path, stat in files.items() if path.startswith(prefix)}

    def read(self, url: str, start: int, stop: int, version: str) -> bytes:
        address = _Address.of(url)
        assert address is not None
        home = f"{self.system.endpoint}/{'datasets/' * bool(address.kind)}{address.repository}"
        link = f"{home}/resolve/{version}/{quote(address.path)}"
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}

        def get() -> bytes:
            with get_session().stream("GET", link, headers=headers, follow_redirects=True, timeout=_WAIT) as answer:
                hf_raise_for_status(answer)
                if answer.status_code != _PARTIAL_CONTENT and answer.headers.get("Content-Length") != str(stop - start):
                    raise StorageError(f"cannot read {url}: the server sends whole files only; download the model")
                return whole(answer.read(), stop - start)

        return self.attempt("read", url, get)

    def _files(self, url: str, address: _Address) -> dict[str, Stat]:
        """Asks which commit the revision names now. A commit's files are listed only once."""
        repository, where = address.repository, {"repo_type": address.kind, "revision": address.revision}
        try:
            commit = self.attempt("list", url, lambda: self.system.repo_info(repository, **where, timeout=_WAIT).sha)
        except StorageError as error:
            if isinstance(cause := error.__cause__, errors.RevisionNotFoundError):
                raise NotACheckpointError(f"{url}: the repository has no revision {address.revision}") from cause
            if isinstance(cause, errors.RepositoryNotFoundError) and not isinstance(cause, errors.GatedRepoError):
                raise NotACheckpointError(f"{url}: no such repository; for a private one, set HF_TOKEN") from cause
            raise

        def listed() -> dict[str, Stat]:
            tree = self.system.list_repo_tree(repository, recursive=True, **where | {"revision": commit})
            return {entry.path: Stat(entry.size, 0, commit) for entry in tree if hasattr(entry, "size")}

        if (repository, commit) not in self._commits:
            self._commits[repository, commit] = self.attempt("list", url, listed)
        return self._commits[repository, commit]

    def put(self, url: str, data: bytes) -> NoReturn:
        _refuse(url)

    def upload(self, url: str, size: int) -> NoReturn:
        _refuse(url)

    def remove(self, urls: Iterable[str]) -> None:
        for url in urls:
            _refuse(url)

    def may_pass(self, error: Exception) -> bool:
        is_of_transport = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)  # of any httpx
        return _status(error) in _MAY_PASS or is_of_transport or isinstance(error, ConnectionError | TimeoutError)

    def is_denial(self, error: Exception) -> bool:
        return _status(error) in (401, 403)

    def explained(self, error: Exception) -> str:
        if self.is_denial(error):
            return "access is refused; accept the model's terms on its page, and set HF_TOKEN"
        return " ".join(super().explained(error).split())


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _refuse(url: str) -> NoReturn:
    raise UsageError(f"cannot write {url}: the Hub is only read; write a folder, and push it with `hf upload`")
