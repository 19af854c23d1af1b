"""Talks to Google Cloud Storage through gcsfs, and to Azure Blob Storage through adlfs. Both retry by themselves."""

from __future__ import annotations

from typing import Any

from ckpttool.storage.backends.object_store import Store, whole

_SMALLEST_BLOCK, _MOST_BLOCKS = 8 << 20, 50_000


class CloudStore(Store):
    def read(self, url: str, start: int, stop: int, version: str) -> bytes:
        """Reads a range and then asks for the version, since neither client tells which one it has read."""

        def get() -> bytes:
            try:
                data = whole(self.system.cat_file(self._path(url), start=start, end=stop), stop - start)
            except Exception:
                self._ensure_version(url, version)  # the range may lie past the end of a new object
                raise
            self._ensure_version(url, version)
            return data

        return self.attempt("read", url, get)

    def _ensure_version(self, url: str, version: str) -> None:
        if (now := self.stat(url)) is None or now.version != version:
            raise FileNotFoundError(url)

    def open_new(self, url: str, size: int) -> Any:
        """Opens an upload with the smallest blocks that Azure's count allows, since each is held in memory."""
        block = max(_SMALLEST_BLOCK, -(-size // (_MOST_BLOCKS << 20)) << 20)
        return self.attempt("write", url, lambda: self.system.open(self._path(url), "wb", block_size=block))

    def is_denial(self, error: Exception) -> bool:
        """Azure's errors have a `status_code`, and gcsfs's a `code`, except that its 403 has only a text."""
        status = getattr(error, "status_code", None) or getattr(error, "code", None)
        return status in (401, 403) or str(error).startswith("Forbidden") or super().is_denial(error)
