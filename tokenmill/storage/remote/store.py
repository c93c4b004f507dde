"""Every request for a URL is made here.

A passing failure is retried. What still fails is a `StoreError` with no credential in it, or a `FileNotFoundError`.
"""

import errno
import functools
import os
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import fsspec

from ..locations import is_web, join, shown
from ..retries import BadReplyError, Result, StoreError, is_transient, kinds_of, status_of, with_retries
from ..store import Info

EXTRAS = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs")}
_VERSION_KEYS = ("ETag", "md5Hash", "crc32c", "etag", "blob_id", "xet_hash", "mtime", "created")
_NOT_CREATED = (400, 409, 412, 501)
_TIME_KEYS = ("LastModified", "mtime", "created")


def info(url: str) -> Info | None:
    """None if nothing is there."""
    try:
        return _info_of(_request(url, "read", lambda files: files.info(url)))
    except FileNotFoundError:
        return None


def file_info(url: str) -> Info | None:
    """None if no file is there. That can take fewer requests to learn than that no folder is."""
    return _request(url, "read", lambda files: _file_info(files, url))


def _file_info(files: Any, url: str) -> Info | None:
    try:
        found = _info_of(getattr(files, "file_info", files.info)(url))
    except Exception as error:
        if _is_missing(error):
            return None
        raise
    return None if found.is_folder else found


def list_folder(url: str) -> dict[str, Info]:
    """What lies directly in a folder, by name. A key such as folder//a has the name /a.

    Of a web page, that is what it links to below itself, with no sizes.
    """
    folder = urlsplit(url)._replace(path=urlsplit(url).path.rstrip("/") + "/").geturl() if is_web(url) else url
    try:
        entries = _request(url, "listed", lambda files: files.ls(folder, detail=True))
    except FileNotFoundError:
        return {}
    return {name: info for name, info in _below(url, entries).items() if "/" not in name.lstrip("/")}


def list_files(url: str) -> dict[str, Info]:
    """All files below a folder, by their paths from it."""
    try:
        entries = _request(url, "listed", lambda files: files.find(url, detail=True))
    except FileNotFoundError:
        return {}
    return {name: info for name, info in _below(url, list(entries.values())).items() if not info.is_folder}


def read(url: str, start: int, end: int) -> bytes:
    """Exactly these bytes, which must lie within the file. A shorter reply is a failure, never the file's end."""

    def ask(files: Any) -> bytes:
        data = files.cat_file(url, start=start, end=end)
        if len(data) != end - start:
            raise BadReplyError(f"{len(data):,} bytes came where {end - start:,} were asked for")
        return data

    return _request(url, "read", ask) if start < end else b""


def read_whole(url: str) -> bytes:
    """A small file, which may be replaced at any moment."""

    def ask(files: Any) -> bytes:
        found = _file_info(files, url)
        if found is None:
            raise not_found(url)
        data = files.cat_file(url, start=0, end=found.size + 1) if found.size else b""
        if len(data) != found.size:
            raise BadReplyError(f"{len(data):,} bytes came of a file of {found.size:,}")
        return data

    return _request(url, "read", ask)


def write(url: str, data: bytes) -> None:
    _request(url, "written", lambda files: files.pipe_file(url, data))


def upload(path: Path, url: str) -> None:
    """The file appears whole, or not at all."""
    _request(url, "written", lambda files: files.put_file(str(path), url))


def create(path: Path, url: str) -> bool:
    """Upload a file unless one is there. False if one is, or if the store cannot be asked for that."""

    def ask(files: Any) -> bool:
        try:
            files.put_file(str(path), url, mode="create")
        except Exception as error:
            if isinstance(error, FileExistsError) or status_of(error) in _NOT_CREATED:
                return False
            raise
        return True

    return _request(url, "written", ask)


def copy(source: str, target: str) -> None:
    """Within one store, which does it by itself."""
    _request(target, "written", lambda files: files.cp_file(source, target))


def remove(url: str) -> None:
    try:
        _request(url, "removed", lambda files: files.rm_file(url))
    except FileNotFoundError:
        return


def pin(url: str) -> str:
    """A URL whose contents no commit can change, where the store has commits."""
    return _request(url, "read", lambda files: files.pin(url)) if url.startswith("hf://") else url


def not_found(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), shown(url))


def _request(url: str, done: str, call: Callable[[Any], Result]) -> Result:
    """`done` says what should have been done to the file."""
    files = _filesystem(url)
    try:
        return with_retries(lambda: call(files))
    except StoreError:
        raise
    except Exception as error:  # each client has errors of its own
        if _is_missing(error) and done != "written":
            raise not_found(url) from None
        raise StoreError(f"{shown(url)} cannot be {done} ({_cause_of(error, url)}). {_remedy(error, url)}") from None


def _is_missing(error: Exception) -> bool:
    return (isinstance(error, FileNotFoundError) or status_of(error) == 404) and not is_transient(error)


def _filesystem(url: str) -> Any:
    scheme = url.partition("://")[0]
    if is_web(url):
        from .web import WebFiles

        return WebFiles()
    if scheme == "hf":
        files = _hub_files(os.getpid())
        files.forget(url)
        return files
    try:
        kind = fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise StoreError(f"{shown(url)} is in no known kind of store. Use s3://, gs://, hf:// or https://.") from None
    except ImportError as error:
        if scheme not in EXTRAS:
            raise StoreError(f"{shown(url)} needs a package for {scheme}://. {error}.") from None
        package, extra = EXTRAS[scheme]
        raise StoreError(
            f"{shown(url)} needs {package}. In tokenmill's folder, run: pip install '.[{extra}]'"
        ) from None
    if scheme in ("s3", "s3a"):
        from .s3 import S3Files

        return S3Files()
    return kind(use_listings_cache=False)


@functools.cache
def _hub_files(process: int) -> Any:
    from ..hub import HubFiles

    return HubFiles()


def _cause_of(error: Exception, url: str) -> str:
    """A server's own words are left out, since they may quote a key."""
    if (status := status_of(error)) and status >= 400:
        return f"HTTP {status}"
    said = shown(" ".join(str(error).split())).replace(urlsplit(url).query or "\0", "")
    return said[:200].rstrip(".") or type(error).__name__


def _remedy(error: Exception, url: str) -> str:
    if "OfflineModeIsEnabled" in kinds_of(error):
        return "Unset HF_HUB_OFFLINE."
    if "NoCredentialsError" in kinds_of(error):
        return "Set up AWS credentials, or for a public bucket set FSSPEC_S3_ANON=true."
    if isinstance(error, BadReplyError):
        return "The file has changed during the run, or the store is failing. Run the same command again."
    if is_transient(error):
        return "It was tried several times. Check the network and the endpoint, then run the same command to resume."
    if isinstance(error, PermissionError) or status_of(error) in (401, 403):
        return "Run `hf auth login`." if url.startswith("hf://") else "Check the credentials, and what they allow."
    return "Check the URL, and that its bucket or repository exists."


def _info_of(entry: dict[str, Any]) -> Info:
    if entry["type"] == "directory":
        return Info(is_folder=True)
    version = next((str(entry[key]) for key in _VERSION_KEYS if entry.get(key)), "")
    time = next((entry[key] for key in _TIME_KEYS if entry.get(key)), None)
    return Info(False, entry["size"] or 0, version, time.timestamp() if isinstance(time, datetime) else None)


def _below(url: str, entries: list[dict[str, Any]]) -> dict[str, Info]:
    """A listing's entries by their paths from the folder. An empty object may stand for a folder, as its name does."""
    if is_web(url):
        prefix = urlsplit(join(url, "x")).path[:-1]
        links = {urlsplit(urljoin(url, entry["name"])).path for entry in entries}
        names = {unquote(link.removeprefix(prefix)) for link in links if link.startswith(prefix)}
        return {name.rstrip("/"): Info(is_folder=name.endswith("/")) for name in names if name.rstrip("/")}
    prefix = _filesystem(url)._strip_protocol(url).rstrip("/") + "/"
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
