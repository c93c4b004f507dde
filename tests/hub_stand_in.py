"""Just enough of the Hub's HTTP interface, on loopback, for the real clients."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """`repos` is {name: {revision: {path: bytes}}}."""

    daemon_threads = True

    def __init__(self, repos=(), gated=()):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos, self.gated, self.downloads = dict(repos), gated, set()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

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
            self.wfile.write(body)

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", urlsplit(self.path).path)
        if not route:
            return self.reply(404)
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

    def send_file(self, files, path):
        if path not in files:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit_of(files))
        data = files[path]
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X_Repo_Commit": commit_of(files)}
        if self.command == "GET":
            self.server.downloads.add(path)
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
