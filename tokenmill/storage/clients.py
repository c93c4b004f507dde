"""Every request for a URL is made here, by the client for its kind of store.

A transient failure is retried. What still fails is a `StoreError` with no credential in it, or a `FileNotFoundError`.
The libraries are imported on first use, since a local run needs none of them.
"""

import contextlib
import functools
import html
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterable
from datetime import datetime
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

from .locations import is_repository, is_web, join, shown
from .network import (
    MAX_REQUESTS,
    BadReplyError,
    Result,
    StoreError,
    explain,
    is_transient,
    not_found,
    status_of,
    unless_missing,
    with_retries,
)

if TYPE_CHECKING:  # loading a tokenizer takes a Store, and no NumPy
    import numpy as np

S3_ATTEMPTS = 6  # botocore's waits between them come to a quarter of a minute
UPLOAD_PART_BYTES = 1 << 23  # boto3 makes parts larger where there would be over 10,000
COPY_PART_BYTES = 1 << 28
TIMEOUT_SECONDS = 60  # to connect, and between two reads
PINNED = re.compile(r"hf://(?P<repository>[^@]+)@(?P<commit>[0-9a-f]{40})(?:/(?P<path>.*))?")
_VERSION_KEYS = ("ETag", "md5Hash", "crc32c", "etag", "blob_id", "xet_hash", "mtime", "created")
_TIME_KEYS = ("LastModified", "mtime", "created")
_CONDITION_FAILED = (409, 412)
_CONDITION_UNKNOWN = (400, 501)
_LINK = re.compile(r"""<a\s[^>]*?\bhref=["']([^"']+)""", re.IGNORECASE)
MAX_TEMPORARY_COPIES = 64  # each holds a file descriptor
MAX_TEMPORARY_BYTES = 1 << 33
_temporary_copies: dict[Hashable, "np.ndarray"] = {}  # the least recently used first
_temporary_lock = threading.Lock()
_creating = threading.Lock()  # so that threads that start together share one client


class Info(NamedTuple):
    """This is what a listing says of a file or a folder."""

    is_folder: bool
    size: int = 0  # in a bucket a file may have a folder's name, and that folder then has the file's size
    version: str = ""  # the store's ETag, or whatever else changes when the file does
    modified: float | None = None


def request(url: str, done: str, call: Callable[["Client"], Result]) -> Result:
    """Make a call with the URL's client. `done` says what it does to the file, as in "cannot be listed"."""
    try:
        with _creating:
            client = client_for(url.partition("://")[0], os.getpid(), _settings())
        return with_retries(lambda: call(client), client.needs_retry)
    except Exception as error:  # each library has errors of its own
        raise explain(error, url, done) from None


def read_range(url: str, start: int, end: int) -> bytes:
    """Return exactly these bytes, which must lie within the file. A shorter reply is a failure, never the end."""

    def read(client: Client) -> bytes:
        data = client.read(url, start, end)
        if len(data) != end - start:
            raise BadReplyError(f"{len(data):,} bytes came where {end - start:,} were asked for")
        return data

    return request(url, "read", read) if start < end else b""


class Client:
    """A client speaks to one kind of store. This one takes any fsspec file system, and the others replace its calls."""

    def __init__(self, files: Any, reader: Any = None) -> None:
        self._files = files
        self._reader = reader or files

    def needs_retry(self, error: BaseException) -> bool:
        return is_transient(error)

    def file_info(self, url: str) -> Info | None:
        """Describe a file, or return None. That can take fewer requests than to learn that no folder is there."""
        info = self.info(url)
        return None if info is None or info.is_folder else info

    def info(self, url: str) -> Info | None:
        return unless_missing(lambda: _info_of(self._files.info(url)))

    def list(self, url: str, *, recursive: bool) -> dict[str, Info]:
        """Describe what lies below a folder, by its path from there."""
        from fsspec.core import strip_protocol

        entries = self._files.find(url, detail=True).values() if recursive else self._files.ls(url, detail=True)
        return _below(strip_protocol(url).rstrip("/") + "/", entries)

    def read(self, url: str, start: int, end: int) -> bytes:
        return self._reader.cat_file(url, start=start, end=end)

    def read_whole(self, url: str) -> bytes:
        """Read a small file, which may be replaced at any moment."""
        info = self.file_info(url)
        if info is None:
            raise not_found(url)
        data = self.read(url, 0, info.size + 1) if info.size else b""
        if len(data) != info.size:
            raise BadReplyError(f"{len(data):,} bytes came of a file of {info.size:,}")
        return data

    def write(self, url: str, data: bytes) -> None:
        self._files.pipe_file(url, data)

    def write_if(self, url: str, data: bytes, version: str | None) -> bool:
        """Write a file if it has that version, or for None if it is missing. Return whether it was written."""
        info = self.file_info(url)
        if (info and info.version) != version:
            return False
        return _if_allowed(lambda: self._files.pipe_file(url, data, mode="overwrite" if info else "create"))

    def upload(self, path: Path, url: str) -> None:
        """Upload a file, which appears whole or not at all."""
        self._files.put_file(str(path), url)

    def create(self, path: Path, url: str) -> bool:
        """Upload a file unless one is there. Return False if one is, or if the store cannot be asked for that."""
        return _if_allowed(lambda: self._files.put_file(str(path), url, mode="create"), _CONDITION_UNKNOWN)

    def copy(self, source: str, target: str) -> None:
        self._files.cp_file(source, target)

    def remove(self, url: str) -> None:
        self._files.rm_file(url)

    def abort_uploads(self, url: str, is_ours: Callable[[str], bool]) -> None:
        """Free the parts of stopped uploads below a folder. Only S3 keeps and bills those for good."""

    def pin(self, url: str) -> str:
        """Return the same URL at a version that cannot change, where the store has those."""
        return url


class HubClient(Client):
    """This client reads hf:// URLs. A file at a known commit takes no call to the Hub's API, which allows few."""

    def __init__(self) -> None:
        import huggingface_hub

        super().__init__(huggingface_hub.HfFileSystem(skip_instance_cache=True))
        self._hub: Any = huggingface_hub
        # The Hub sends a large file's readers to a signed URL. It limits its own requests, and not those.
        self._redirects: dict[str, str] = {}

    def pin(self, url: str) -> str:
        if PINNED.fullmatch(url) or not is_repository(url):
            return url
        found = self._files.resolve_path(url)
        commit = self._hub.HfApi().repo_info(found.repo_id, repo_type=found.repo_type, revision=found.revision).sha
        prefix = self._hub.constants.REPO_TYPES_URL_PREFIXES.get(found.repo_type, "")
        return f"hf://{prefix}{found.repo_id}@{commit}/{found.path_in_repo}".rstrip("/")

    def info(self, url: str) -> Info | None:
        self._forget(url)
        return super().info(url)

    def list(self, url: str, *, recursive: bool) -> dict[str, Info]:
        self._forget(url)
        return super().list(url, recursive=recursive)

    def _forget(self, url: str) -> None:
        """The library remembers listings, and is right only about those of a commit."""
        if not PINNED.fullmatch(url):
            self._files.dircache.clear()

    def read(self, url: str, start: int, end: int) -> bytes:
        if pinned := PINNED.fullmatch(url):
            address = (
                f"{self._files.endpoint}/{pinned['repository']}/resolve/{pinned['commit']}/{quote(pinned['path'])}"
            )
        else:
            address = self._files.url(url)
        headers = _range_headers(start, end)
        get = functools.partial(self._hub.get_session().get, follow_redirects=True, timeout=TIMEOUT_SECONDS)
        reply = get(self._redirects[address], headers=headers) if address in self._redirects else None
        if reply is None or reply.status_code != 206:  # it may have expired
            reply = get(address, headers=self._hub.utils.build_hf_headers() | headers)
            self._hub.utils.hf_raise_for_status(reply)
            if pinned and reply.url.host != urlsplit(address).hostname:
                self._redirects[address] = str(reply.url)
        if reply.status_code != 206:  # a mirror that ignores ranges
            return reply.content[start:end]
        _require_range(reply, start)
        return reply.content


class S3Client(Client):
    """This client leaves credentials, retries and transfers in parts to boto3."""

    def __init__(self) -> None:
        import boto3
        import botocore.config
        import fsspec.config
        from boto3.s3.transfer import TransferConfig

        given = fsspec.config.conf.get("s3", {})  # such as FSSPEC_S3_ANON, which `datasets` goes by too
        is_anonymous = str(given.get("anon")).lower() in ("true", "1")
        config = botocore.config.Config(
            max_pool_connections=2 * MAX_REQUESTS,
            retries={"mode": "standard", "total_max_attempts": int(os.environ.get("AWS_MAX_ATTEMPTS", S3_ATTEMPTS))},
            signature_version=botocore.UNSIGNED if is_anonymous else None,
        )
        keys = (given.get(name) for name in ("key", "secret", "token"))
        session = boto3.Session(*keys, profile_name=given.get("profile"))
        self._s3 = session.client("s3", endpoint_url=given.get("endpoint_url"), config=config)
        self._transfers = functools.partial(TransferConfig, preferred_transfer_client="classic")
        self._must_be_new: set[tuple[str, str]] = set()
        for call in ("PutObject", "CompleteMultipartUpload"):
            self._s3.meta.events.register(f"before-parameter-build.s3.{call}", self._add_condition)

    def needs_retry(self, error: BaseException) -> bool:
        """boto3 has retried the request itself, but knows nothing of a body that breaks off afterwards."""
        return isinstance(error, BadReplyError)

    def file_info(self, url: str) -> Info | None:
        found = unless_missing(lambda: self._s3.head_object(**_object(url))) if _object(url)["Key"] else None
        return found and _info_of(found | {"type": "file", "size": found["ContentLength"]})

    def info(self, url: str) -> Info | None:
        if info := None if url.endswith("/") else self.file_info(url):
            return info
        found = unless_missing(lambda: self._s3.list_objects_v2(**_prefix(url), MaxKeys=1))
        return Info(is_folder=True) if found and (found.get("Contents") or not _prefix(url)["Prefix"]) else None

    def list(self, url: str, *, recursive: bool) -> dict[str, Info]:
        """S3 takes a doubled slash for a folder with no name. The key folder//a is listed here as /a."""
        place = _prefix(url)
        prefixes = [place["Prefix"]]
        entries = []
        for prefix in prefixes:
            options = place | {"Prefix": prefix} | ({} if recursive else {"Delimiter": "/"})
            for page in self._s3.get_paginator("list_objects_v2").paginate(**options):
                files = page.get("Contents", ())
                folders = [each["Prefix"] for each in page.get("CommonPrefixes", ())]
                entries += [each | {"name": each["Key"], "type": "file", "size": each["Size"]} for each in files]
                entries += [{"name": name, "type": "directory"} for name in folders]
                prefixes += [name for name in folders if name == f"{prefix}/"]
        return _below(place["Prefix"], entries)

    def read(self, url: str, start: int, end: int) -> bytes:
        return self._get(url, Range=f"bytes={start}-{end - 1}")

    def read_whole(self, url: str) -> bytes:
        return self._get(url)

    def _get(self, url: str, **options: str) -> bytes:
        with self._s3.get_object(**_object(url), **options)["Body"] as body:
            try:
                return body.read()
            except Exception as error:  # urllib3's, or botocore's for a wrong length or checksum
                raise BadReplyError("the reply broke off") from error

    def write(self, url: str, data: bytes) -> None:
        self._s3.put_object(**_object(url), Body=data)

    def write_if(self, url: str, data: bytes, version: str | None) -> bool:
        condition = {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
        try:
            return _if_allowed(lambda: self._s3.put_object(**_object(url), Body=data, **condition))
        except Exception as error:
            if status_of(error) not in (404, *_CONDITION_UNKNOWN):
                raise
        info = self.file_info(url)  # the file has gone, or the store has no conditional writes
        if is_unchanged := (info and info.version) == version:
            self.write(url, data)
        return is_unchanged

    def upload(self, path: Path, url: str) -> None:
        self._s3.upload_file(str(path), **_object(url), Config=self._transfers(multipart_chunksize=UPLOAD_PART_BYTES))

    def create(self, path: Path, url: str) -> bool:
        place = _object(url)
        self._must_be_new.add((place["Bucket"], place["Key"]))
        try:
            return _if_allowed(lambda: self.upload(path, url), _CONDITION_UNKNOWN)
        finally:
            self._must_be_new.discard((place["Bucket"], place["Key"]))

    def _add_condition(self, params: dict[str, Any], **event: object) -> None:
        """boto3's transfers take no condition, so this hook of botocore's adds it to their last request."""
        if (params["Bucket"], params["Key"]) in self._must_be_new:
            params["IfNoneMatch"] = "*"

    def copy(self, source: str, target: str) -> None:
        config = self._transfers(multipart_threshold=COPY_PART_BYTES, multipart_chunksize=COPY_PART_BYTES)
        self._s3.copy(_object(source), **_object(target), Config=config)

    def remove(self, url: str) -> None:
        self._s3.delete_object(**_object(url))

    def abort_uploads(self, url: str, is_ours: Callable[[str], bool]) -> None:
        from botocore.exceptions import ClientError

        place = _prefix(url)
        with contextlib.suppress(ClientError):  # many a role may write objects, and not list uploads
            for page in self._s3.get_paginator("list_multipart_uploads").paginate(**place):
                for upload in page.get("Uploads", ()):
                    key = upload["Key"]
                    if key.startswith(place["Prefix"]) and is_ours(key.removeprefix(place["Prefix"])):
                        self._s3.abort_multipart_upload(Bucket=place["Bucket"], Key=key, UploadId=upload["UploadId"])


def _object(url: str) -> dict[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return {"Bucket": bucket, "Key": key}


def _prefix(url: str) -> dict[str, str]:
    bucket, key = _object(url.rstrip("/")).values()
    return {"Bucket": bucket, "Prefix": key and f"{key}/"}


class WebClient(Client):
    """This client reads http:// and https://, by GET alone, since a signed URL allows no HEAD.

    From a server that ignores ranges it downloads a file whole, and reads the ranges from a temporary copy.
    """

    def __init__(self) -> None:
        import requests.adapters

        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=2 * MAX_REQUESTS))
        self._copied: dict[str, object] = {}  # the version and the length of each temporary copy, by its URL

    def info(self, url: str) -> Info | None:
        if urlsplit(url).path.endswith("/"):
            return Info(is_folder=True)
        if (reply := unless_missing(lambda: self._get(url, 0, 1))) is None:
            return None
        with reply:
            if urlsplit(reply.url).path.endswith("/"):
                return Info(is_folder=True)
            version = reply.headers.get("ETag") or reply.headers.get("Last-Modified") or ""
            if reply.status_code == 416:  # it has no first byte
                return Info(False, 0, version)
            if reply.status_code == 206:
                reply.raw.read()  # which keeps the connection
                return Info(False, _whole_size(reply), version)
            copy = temporary_copy(url)
            about = (version, reply.headers.get("Content-Length"))
            if copy is None or not version or self._copied.get(url) != about:
                copy = copy_temporarily(url, functools.partial(_download, url, reply))
                self._copied[url] = about
            return Info(False, len(copy), version)

    def list(self, url: str, *, recursive: bool) -> dict[str, Info]:
        """A web folder is a page, and holds what that links to below itself. No size is known."""
        prefix = urlsplit(join(url, "x")).path[:-1]
        page = urlsplit(url)._replace(path=prefix).geturl()
        reply = self._session.get(page, timeout=TIMEOUT_SECONDS)
        reply.raise_for_status()
        links = [urlsplit(urljoin(page, html.unescape(link))) for link in _LINK.findall(reply.text)]
        paths = [link.path for link in links if link.hostname == urlsplit(url).hostname]
        names = {unquote(path.removeprefix(prefix)) for path in paths if path.startswith(prefix)}
        return {name.rstrip("/"): Info(is_folder=name.endswith("/")) for name in names if name.rstrip("/")}

    def read(self, url: str, start: int, end: int) -> bytes:
        if (copy := temporary_copy(url)) is None:
            with self._get(url, start, end) as reply:
                if reply.status_code == 416:
                    return b""
                if reply.status_code == 206:
                    _require_range(reply, start)
                    return reply.raw.read()
                copy = copy_temporarily(url, functools.partial(_download, url, reply))
        return copy[start:end].tobytes()

    def _get(self, url: str, start: int, end: int) -> Any:
        reply = self._session.get(url, headers=_range_headers(start, end), stream=True, timeout=TIMEOUT_SECONDS)
        if not reply.ok and reply.status_code != 416:
            reply.close()
            reply.raise_for_status()
        return reply


def _range_headers(start: int, end: int) -> dict[str, str]:
    return {"Accept-Encoding": "identity", "Range": f"bytes={start}-{end - 1}"}


def _require_range(reply: Any, start: int) -> None:
    if not reply.headers.get("Content-Range", f"bytes {start}-").startswith(f"bytes {start}-"):
        raise BadReplyError("the reply holds another range than was asked for")


def _whole_size(reply: Any) -> int:
    """Return the size of the file that a partial reply is from."""
    stated = re.fullmatch(r"bytes \d+-\d+/(\d+)", reply.headers.get("Content-Range", ""))
    if not stated:
        raise BadReplyError("the reply does not say which range it holds")
    return int(stated[1])


def _download(url: str, reply: Any, file: IO[bytes]) -> None:
    if "Content-Length" not in reply.headers and "chunked" not in reply.headers.get("Transfer-Encoding", "").lower():
        raise StoreError(
            f"{shown(url)} comes with no length, so a broken download would pass for a whole one. "
            "Download it, and pass the file."
        )
    shutil.copyfileobj(reply.raw, file, 1 << 20)


@functools.lru_cache(maxsize=8)
def client_for(scheme: str, process: int, settings: object) -> Client:
    """Make a scheme's client. A forked process, or other credentials in the environment, get a new one."""
    if is_web(f"{scheme}://"):
        return WebClient()
    if scheme == "hf":
        return HubClient()
    try:
        if scheme in ("s3", "s3a"):
            return S3Client()
        if scheme in ("gs", "gcs"):
            return _gcs_client()
    except ImportError:
        package, extra = ("boto3", "s3") if scheme.startswith("s3") else ("gcsfs", "gcs")
        raise StoreError(f"{scheme}:// needs {package}. In tokenmill's folder, run: pip install '.[{extra}]'") from None
    import fsspec

    try:
        kind = fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise StoreError(f"{scheme}:// is no known kind of store. Use s3://, gs://, hf:// or https://.") from None
    except ImportError as error:
        raise StoreError(f"{scheme}:// needs a package. {error}.") from None
    return Client(kind(use_listings_cache=False))


def _gcs_client() -> Client:
    """Make a client that reads objects as they are stored, so one with `Content-Encoding: gzip` has its listed size."""
    from gcsfs.core import GCSFileSystem

    files = GCSFileSystem(use_listings_cache=False, skip_instance_cache=True)
    as_stored = files.session_kwargs | {"auto_decompress": False, "headers": {"Accept-Encoding": "gzip"}}
    return Client(files, GCSFileSystem(session_kwargs=as_stored, skip_instance_cache=True))


def _settings() -> object:
    names = ("PROFILE", "ACCESS_KEY_ID", "SESSION_TOKEN", "ENDPOINT_URL", "MAX_ATTEMPTS")
    return tuple(os.environ.get(f"AWS_{name}") for name in names)


def _if_allowed(write: Callable[[], object], other_refusals: tuple[int, ...] = ()) -> bool:
    """Make a conditional write, and return whether its condition held."""
    try:
        write()
    except Exception as error:
        if isinstance(error, FileExistsError) or status_of(error) in _CONDITION_FAILED + other_refusals:
            return False
        raise
    return True


def _info_of(entry: dict[str, Any]) -> Info:
    if entry["type"] == "directory":
        return Info(is_folder=True)
    version = next((str(entry[key]) for key in _VERSION_KEYS if entry.get(key)), "")
    time = next((entry[key] for key in _TIME_KEYS if entry.get(key)), None)
    return Info(False, entry["size"] or 0, version, time.timestamp() if isinstance(time, datetime) else None)


def _below(prefix: str, entries: Iterable[dict[str, Any]]) -> dict[str, Info]:
    """Name a listing's entries by their paths from the folder. An empty object whose key ends in / is a folder."""
    files = {}
    folders = set()
    for entry in entries:
        name = entry["name"].removeprefix(prefix)
        if not entry["name"].startswith(prefix) or not name.strip("/"):
            continue
        if name.endswith("/") or entry["type"] == "directory":
            folders.add(name.rstrip("/"))
        else:
            files[name] = _info_of(entry)
    return files | {name: Info(is_folder=True, size=files[name].size if name in files else 0) for name in folders}


def temporary_copy(key: Hashable) -> "np.ndarray | None":
    """Return the bytes that `copy_temporarily` has kept under a key, unless newer ones have pushed them out."""
    with _temporary_lock:
        if key in _temporary_copies:
            _temporary_copies[key] = _temporary_copies.pop(key)
        return _temporary_copies.get(key)


def copy_temporarily(key: Hashable, download: Callable[[IO[bytes]], object]) -> "np.ndarray":
    """Download a file that no checksum vouches for, and map its bytes. The copy ends with this process."""
    import numpy as np

    with tempfile.TemporaryFile() as file:
        download(file)
        file.flush()
        data = np.memmap(file, np.uint8, "r") if file.tell() else np.empty(0, np.uint8)
    with _temporary_lock:
        copies = _temporary_copies
        copies.pop(key, None)
        while len(copies) >= MAX_TEMPORARY_COPIES or sum(map(len, copies.values())) > MAX_TEMPORARY_BYTES:
            del copies[next(iter(copies))]
        copies[key] = data
    return data
