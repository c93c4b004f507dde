"""Just enough of the Hub's HTTP interface, on loopback, for the real clients; and a dataset to put there."""

import base64
import hashlib
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq

CARD = """---
configs:
- config_name: one
  default: true
  data_files:
  - {split: train, path: data/train-*}
  - {split: test, path: data/test-*}
- config_name: two
  data_files: other/*
---
"""


def texts(name):
    return [f"{name} {i}" for i in range(300)]


def parquet(name):
    stream = io.BytesIO()
    pq.write_table(pa.table({"id": range(300), "Text": texts(name)}), stream)
    return stream.getvalue()


def repository(edition=""):
    paths = ("data/train-0", "data/train-1", "data/train-2", "data/test-0", "other/part")
    return {"README.md": CARD.encode()} | {f"{path}.parquet": parquet(path + edition) for path in paths}


TRAIN = texts("data/train-0") + texts("data/train-1") + texts("data/train-2")


class Hub(ThreadingHTTPServer):
    """`repos` is {name: {revision: {path: bytes}}}, of datasets. Uploads go to `models`, {name: {path: bytes}}.

    `fault(method, path)` gives None, a status, or "empty" for a file's reply with nothing in it.
    """

    daemon_threads = True

    def __init__(self, repos=(), gated=()):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos, self.gated, self.downloads = dict(repos), gated, set()
        self.models, self.private, self.refuses_commits = {}, set(), False
        self.requests, self.sent_bytes, self.fault = [], 0, lambda method, path: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent_bytes += len(body)
            self.wfile.write(body)

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self.path)
        self.fault = self.server.fault(self.command, unquote(self.path))
        if isinstance(self.fault, int):
            return self.reply(self.fault, **({"Retry_After": 1} if self.fault == 429 else {}))
        route = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", urlsplit(self.path).path)
        if not route:
            return self.serve_models(urlsplit(self.path).path, body)
        name, verb, revision, path = (unquote(part or "") for part in route.groups())
        if name in self.server.gated:
            return self.reply(401, X_Error_Code="GatedRepo")
        if name not in self.server.repos:
            return self.reply(404, X_Error_Code="RepoNotFound")
        revisions = self.server.repos[name]
        files = (revisions | {commit_of(files): files for files in revisions.values()}).get(revision or "main")
        if files is None:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if verb == "resolve":
            return self.send_file(files, path)
        if verb in ("tree", "paths-info"):
            return self.send_tree(files, path, "recursive=true" in self.path.lower() or verb != "tree")
        return self.reply(
            200, {"id": name, "sha": commit_of(files), "siblings": [{"rfilename": file} for file in files]}
        )

    do_HEAD = do_POST = do_GET  # noqa: N815

    def serve_models(self, path, body):
        role, models = self.headers.get("Authorization", "").removeprefix("Bearer "), self.server.models
        if role not in ("read", "write"):
            return self.reply(401)
        if path == "/api/whoami-v2":
            return self.reply(200, {"name": "me", "orgs": [{"name": "team"}], "auth": {"accessToken": {"role": role}}})
        if path == "/api/validate-yaml":
            return self.reply(200, {})
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            if name not in models and (request.get("private") or request.get("visibility") == "private"):
                self.server.private.add(name)
            models.setdefault(name, {})
            return self.reply(200, {"url": f"{self.server.url}/{name}"})
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/main/?(.*))?", path)
        if not route or route[1] not in models:
            return self.reply(404, X_Error_Code="RepoNotFound")
        name, verb, file = route.groups()
        if verb == "resolve":
            return self.send_file(models[name], file)
        if verb == "tree":
            return self.send_tree({".gitattributes": b""} | models[name], "", recursive=True)
        if verb == "preupload":
            modes = [
                {"path": each["path"], "uploadMode": "regular", "shouldIgnore": False}
                for each in json.loads(body)["files"]
            ]
            return self.reply(200, {"files": modes})
        if verb == "commit":
            if self.server.refuses_commits:
                return self.reply(403)
            added = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            models[name] |= {each["path"]: base64.b64decode(each["content"]) for each in added}
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "deletedFile":
                    del models[name][line["value"]["path"]]
            commit = commit_of(models[name])
            return self.reply(200, {"commitUrl": f"{self.server.url}/{name}/commit/{commit}", "commitOid": commit})
        return self.reply(200, {"id": name, "private": name in self.server.private, "sha": commit_of(models[name])})

    def send_file(self, files, path):
        if path not in files:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit_of(files))
        data = files[path]
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X_Repo_Commit": commit_of(files)}
        if self.command == "GET":
            self.server.downloads.add(path)
            if self.fault == "empty":
                return self.reply(200, **headers)
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.reply(206, data[int(wanted[1]) : int(wanted[2] or len(data)) + 1], **headers)
        return self.reply(200, data, **headers)

    def send_tree(self, files, folder, recursive):
        entries = {path: {"type": "file", "size": len(data)} for path, data in files.items()}
        entries |= {path.rpartition("/")[0]: {"type": "directory"} for path in files if "/" in path}
        prefix = f"{folder}/" if folder else ""
        listed = [path for path in entries if path.startswith(prefix) and (recursive or "/" not in path[len(prefix) :])]
        if not listed:
            return self.reply(404, X_Error_Code="EntryNotFound")
        return self.reply(200, [{"path": path, "oid": "0" * 40, **entries[path]} for path in listed])
