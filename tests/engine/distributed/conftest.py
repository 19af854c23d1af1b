from tests.storage.backends.conftest import _server, s3  # noqa: F401
