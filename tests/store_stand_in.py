"""moto's S3 server on loopback, behind a proxy that notes each request and can spoil it."""

import contextlib
import hashlib
import http.client
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from helpers import free_port

SECRET = "s3cr3t/never+shown"
KEY = "AKIANEVERSHOWN"


class Request(NamedTuple):
    method: str
    path: str
    query: str
    range: str | None
    is_conditional: bool

    @property
    def is_change(self):
        return self.method in ("PUT", "POST", "DELETE") and not self.path.endswith("/lease.json")


class S3Server(ThreadingHTTPServer):
    """`fault(request)` gives None, a status, "drop", "cut" (the connection ends early) or "short" (a lying reply).

    It may also give a whole reply: a status, headers and a body.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Proxy)
        self.moto_port = free_port()
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.moto_port)]
        self._moto = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()
        while not self._is_up():
            assert self._moto.poll() is None
            time.sleep(0.05)

    def _is_up(self):
        with contextlib.suppress(OSError):
            http.client.HTTPConnection("127.0.0.1", self.moto_port).connect()
            return True

    def reset(self):
        self.requests, self.fault = [], lambda request: None

    def client(self):
        """Not ours, and not through the proxy."""
        import boto3

        options = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
        return boto3.client("s3", endpoint_url=f"http://127.0.0.1:{self.moto_port}", **options)

    def handle_error(self, *args):
        """A client that is killed, or that leaves early."""

    def __exit__(self, *error):
        self._moto.kill()
        self._moto.wait()
        self.shutdown()
        self.server_close()


class Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        is_conditional = "If-None-Match" in self.headers or "If-Match" in self.headers
        wanted = self.headers.get("Range") or self.headers.get("x-amz-copy-source-range")
        request = Request(self.command, unquote(url.path), url.query, wanted, is_conditional)
        self.server.requests.append(request)
        fault = self.server.fault(request)
        self.close_connection = fault in ("drop", "cut")
        if fault == "drop":
            return None
        if isinstance(fault, tuple):
            return self.reply(fault[0], {"Content-Length": len(fault[2])} | fault[1], fault[2])
        if isinstance(fault, int):
            codes = {400: "RequestTimeout", 403: "AccessDenied", 501: "NotImplemented", 503: "SlowDown"}
            code = codes.get(fault, "InternalError")
            error = f"<Error><Code>{code}</Code><Message>No, {KEY}.</Message></Error>".encode()
            return self.reply(fault, {"Content-Length": len(error)}, error)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.moto_port)) as moto:
            moto.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            answer = moto.getresponse()
            data = answer.read()
        headers = {
            name: value for name, value in answer.getheaders() if not name.startswith(("Connection", "x-amz-checksum"))
        }
        if fault in ("cut", "short"):
            data = data[: len(data) // 2]
        if fault == "short":
            headers["Content-Length"] = len(data)
        return self.reply(answer.status, headers, data)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET  # noqa: N815

    def reply(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)


class Bucket:
    def __init__(self, store, name):
        self.store, self.name, self.url = store, name, f"s3://{name}"
        self.client = store.client()
        self.client.create_bucket(Bucket=name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)
        return f"{self.url}/{key}"

    def put_folder(self, folder, prefix):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder).as_posix()}", path.read_bytes())
        return f"{self.url}/{prefix}"

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def names(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", ())]

    def contents(self, prefix):
        return {key.removeprefix(f"{prefix}/"): self.get(key) for key in self.names(f"{prefix}/")}

    def snapshot(self, prefix):
        return {name: hashlib.sha256(data).hexdigest() for name, data in self.contents(prefix).items()}

    def uploads(self):
        """The keys of the uploads in parts that are neither finished nor aborted."""
        return [upload["Key"] for upload in self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", ())]

    def clear(self, prefix):
        for key in self.names(f"{prefix}/"):
            self.client.delete_object(Bucket=self.name, Key=key)
