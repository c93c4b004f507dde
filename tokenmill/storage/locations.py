"""A location is a local path or a URL. A URL may hold a password or a signature."""

import os
import re
from pathlib import Path
from urllib.parse import quote, urlsplit

from ..errors import TokenmillError

Location = Path | str  # a str is a URL
_URL = re.compile(r"([a-z0-9]+::)*[a-z][a-z0-9+.-]+:/", re.IGNORECASE)  # pathlib makes s3:/bucket of s3://bucket
_WEB = ("http://", "https://")
_USER = re.compile(r"(?<=://)[^/?#\s]*@")
_KEY_PAIR = re.compile(r"(?<=://)[^/:@]+:[^@]*@")  # a bucket's name has no colon, and a secret key may have slashes
_QUERY = re.compile(r"(https?://[^?#\s]*)[?#][^\s'\"]*", re.IGNORECASE)


def is_url(text: object) -> bool:
    return isinstance(text, str) and "://" in text and bool(_URL.match(text)) and not text.startswith("file://")


def is_web(url: str) -> bool:
    return url.startswith(_WEB)


def is_repository(url: str) -> bool:
    """Say whether a URL is in a repository on the Hub, where each write is a commit."""
    return url.startswith("hf://") and not url.startswith("hf://buckets/")


def locate(given: str | os.PathLike[str], what: str) -> Location:
    """Return the location that a user wrote. `what` names it in a message."""
    text = os.fspath(given).removeprefix("file://")
    if not _URL.match(text):
        return Path(text).expanduser()
    scheme, _, rest = text.partition(":/")
    url = f"{scheme.lower()}://{rest.removeprefix('/')}"
    if "::" in scheme:
        raise TokenmillError(f"{what} chains file systems with '::'. Give the plain URL: archives are found out.")
    if not is_web(url) and shown(url) != url:
        raise TokenmillError(f"{what} has a credential in its URL. Leave it out, and set it in the environment.")
    if not rest.strip("/"):
        raise TokenmillError(f"{what} {url} names no bucket or host. Write it as in s3://bucket/folder.")
    return url


def local_path(given: str | os.PathLike[str], what: str) -> Path:
    """Return the path that a user wrote, and refuse a URL. `what` names it in a message."""
    location = locate(given, what)
    if isinstance(location, str):
        raise TokenmillError(f"{what} {shown(location)} is a URL, and must be local. Use a local or mounted folder.")
    return location


def shown(text: str) -> str:
    """Return the text with no user, password or query in its URLs. Only this goes into a message or a file."""
    if "://" not in text:
        return text
    if is_url(text) and not is_web(text.lower()):
        text = _KEY_PAIR.sub("", text)
    return _QUERY.sub(r"\1", _USER.sub("", text))


def join(url: str, name: str) -> str:
    """Return the URL of a file in a folder. A query stays at the end."""
    if not name:
        return url
    if not is_web(url):
        return f"{url.rstrip('/')}/{name}"
    parts = urlsplit(url)
    return parts._replace(path=f"{parts.path.rstrip('/')}/{quote(name)}").geturl()


def parent(url: str) -> str:
    """Return the URL of a file's folder, with no query."""
    return (url.partition("?")[0] if is_web(url) else url).rpartition("/")[0]


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tokenmill")
