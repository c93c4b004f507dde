"""http:// and https://, for reading."""

import io
import re
import tempfile
from typing import IO, Any
from urllib.parse import urlsplit

import aiohttp
import yarl
from fsspec.asyn import sync_wrapper
from fsspec.implementations.http import HTTPFileSystem

from ..locations import shown
from ..retries import BadReplyError, StoreError

TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)
MAX_COPIES = 64
_CHUNK_BYTES = 1 << 20
_AS_STORED = {"Accept-Encoding": "identity"}


class WebFiles(HTTPFileSystem):
    """fsspec's, where that breaks a promise.

    Its `info` takes any failure for a missing file, and tries HEAD, which a signed URL does not allow. Its `cat_file`
    takes the whole file for the range that it asked for, where a server ignores ranges. From such a server we
    download a file whole, into a temporary one, and keep the latest of those.
    """

    def __init__(self) -> None:
        super().__init__(client_kwargs={"trust_env": True, "timeout": TIMEOUT})
        self._copies: dict[str, tuple[dict[str, Any], IO[bytes]]] = {}

    def encode_url(self, url: str) -> yarl.URL:
        """A signature covers a URL as it is spelled."""
        return yarl.URL(url, encoded="%" in url and " " not in url)

    async def _info(self, url: str, **options: Any) -> dict[str, Any]:
        if urlsplit(url).path.endswith("/"):
            return {"name": url, "type": "directory", "size": 0}
        async with await self._ask(url, 0, 1) as reply:
            if reply.url.path.endswith("/"):
                return {"name": url, "type": "directory", "size": 0}
            version = reply.headers.get("ETag") or reply.headers.get("Last-Modified")
            info = {"name": url, "type": "file", "ETag": version}
            if reply.status == 416:  # it has no first byte
                return info | {"size": 0}
            if reply.status == 206:
                return info | {"size": _range_of(reply)[1]}
            about = info | {"size": reply.content_length}
            if not version or url not in self._copies or self._copies[url][0] != about:
                self._keep(url, about, await _download(url, reply))
            return info | {"size": self._copies[url][1].seek(0, io.SEEK_END)}

    async def _cat_file(self, url: str, start: int = 0, end: int = 0, **options: Any) -> bytes:
        if url not in self._copies:
            async with await self._ask(url, start, end) as reply:
                if reply.status == 416:
                    return b""
                if reply.status == 206:
                    if _range_of(reply)[0] != start:
                        raise BadReplyError("the reply holds another range than was asked for")
                    return await reply.read()
                self._keep(url, {}, await _download(url, reply))
        _, copy = self._copies[url]
        copy.seek(start)
        return copy.read(end - start)

    info = sync_wrapper(_info)
    cat_file = sync_wrapper(_cat_file)

    async def _ask(self, url: str, start: int, end: int) -> aiohttp.ClientResponse:
        session = await self.set_session()
        headers = _AS_STORED | {"Range": f"bytes={start}-{end - 1}"}
        reply = await session.get(self.encode_url(url), headers=headers, auto_decompress=False)
        if reply.status != 416:
            reply.raise_for_status()
        return reply

    def _keep(self, url: str, info: dict[str, Any], copy: IO[bytes]) -> None:
        if url in self._copies:
            self._copies.pop(url)[1].close()
        if len(self._copies) >= MAX_COPIES:
            self._copies.pop(next(iter(self._copies)))[1].close()
        self._copies[url] = info, copy


def _range_of(reply: aiohttp.ClientResponse) -> tuple[int, int]:
    """Where a partial reply starts, and the size of the whole file."""
    stated = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", reply.headers.get("Content-Range", ""))
    if not stated:
        raise BadReplyError("the reply does not say which range it holds")
    return int(stated[1]), int(stated[2])


async def _download(url: str, reply: aiohttp.ClientResponse) -> IO[bytes]:
    if reply.content_length is None and "chunked" not in reply.headers.get("Transfer-Encoding", "").lower():
        raise StoreError(
            f"{shown(url)} comes with no length, so a broken download would pass for a whole one. "
            "Download it, and pass the file."
        )
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    async for chunk in reply.content.iter_chunked(_CHUNK_BYTES):
        copy.write(chunk)
    return copy
