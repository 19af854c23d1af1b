"""moto's S3 on loopback, with a log of its requests and faults on demand."""

import logging
import os
import re
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import parse_qs, unquote


@dataclass
class Request:
    method: str
    path: str
    query: str
    sent: int = 0
    received: int = 0

    @property
    def is_listing(self):
        return "list-type" in self.query


class Server:
    def __init__(self):
        import boto3
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self.requests, self.fault = [], lambda request: None
        self._moto, self._one_at_a_time = create_backend_app("s3"), threading.Lock()
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}
        self.client = boto3.client("s3", endpoint_url=self.endpoint, **keys)

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def upload(self, folder, url):
        bucket, prefix = split(url)
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            self.client.put_object(Bucket=bucket, Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())
        return url

    def snapshot(self, url):
        """Every object whose key starts so, by the rest of its key."""
        bucket, prefix = split(url)
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        keys = [entry["Key"] for page in pages for entry in page.get("Contents", ())]
        return {k[len(prefix) + 1 :]: self.client.get_object(Bucket=bucket, Key=k)["Body"].read() for k in keys}

    def open_uploads(self, url):
        return self.client.list_multipart_uploads(Bucket=split(url)[0]).get("Uploads", [])

    @contextmanager
    def watching(self, fault=lambda request: None):
        """`fault(request)` gives an HTTP status, "cut" in the body, "lost" for no answer, or None."""
        self.requests, self.fault = [], fault
        try:
            yield self.requests
        finally:
            self.requests, self.fault = [], lambda request: None

    def _answer(self, environ, start_response):
        from werkzeug.wrappers import Request as Http
        from werkzeug.wrappers import Response

        request = Request(environ["REQUEST_METHOD"], unquote(environ["PATH_INFO"]), environ["QUERY_STRING"])
        request.received = int(environ.get("CONTENT_LENGTH") or 0)
        with self._one_at_a_time:
            self.requests.append(request)
            fault = self.fault(request)
            if isinstance(fault, int):
                Http(environ).get_data()
                code = {403: "AccessDenied", 503: "SlowDown"}.get(fault, "InternalError")
                error = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
                response = Response("" if request.method == "HEAD" else error, fault)
            else:
                response = Response.from_app(self._moto, environ, buffered=True)
        body = response.get_data()
        request.sent = len(body) if request.method == "GET" and not request.query else 0
        start_response(response.status, list(response.headers))
        if fault == "cut" and body:
            yield body[: len(body) // 2]
        if fault in ("cut", "lost"):
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionResetError
        yield body


class Role:
    """Denies as an IAM policy that grants objects by pattern, and `s3:ListBucket` for the same `s3:prefix`.

    Any other request to the bucket is denied. So is a missing key, as S3 does without a right to list the bucket.
    """

    def __init__(self, server, *patterns, lists=(), denies=()):
        self._bucket, self._patterns, self._lists, self._denies = split(server.url)[0], patterns, lists, denies

    def __call__(self, request):
        return None if self._allows(request) else 403

    def _allows(self, request):
        from moto.s3.models import s3_backends

        if not (key := request.path[1:].partition("/")[2]):
            prefix = parse_qs(request.query).get("prefix", [""])[0]
            return request.is_listing and _matches(prefix, (*self._patterns, *self._lists))
        if request.method in ("GET", "HEAD") and not s3_backends["123456789012"]["aws"].get_object(self._bucket, key):
            return False
        return _matches(key, self._patterns) and not _matches(key, self._denies)


def _matches(text, patterns):
    return any(fnmatchcase(text, pattern) for pattern in patterns)


def split(url):
    return re.fullmatch(r"s3://([^/]+)/?(.*)", url).groups()


def point_at(endpoint, monkeypatch, nowhere):
    """Dummy credentials, and no way for a client to look for others."""
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    settings = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(nowhere),
        "AWS_SHARED_CREDENTIALS_FILE": str(nowhere),
        "BOTO_CONFIG": str(nowhere),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
