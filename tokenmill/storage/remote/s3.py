"""s3://"""

import os
from typing import Any

from fsspec.asyn import sync_wrapper
from s3fs import S3FileSystem

from ..threads import MAX_REQUESTS

UPLOAD_PART_BYTES = 1 << 23  # ten are on their way at once, from memory
MAX_UPLOAD_PARTS = 9000  # S3 takes 10,000


class S3Files(S3FileSystem):
    """s3fs's, with one request for each question. Where it finds nothing, its own methods ask up to twice more."""

    def __init__(self, **settings: Any) -> None:
        """fsspec passes the user's own settings, such as FSSPEC_S3_ANON."""
        retries = {"mode": "standard", "total_max_attempts": 2}  # the client's own, for the parts of an upload
        config = {"max_pool_connections": 2 * MAX_REQUESTS, "retries": retries} | settings.get("config_kwargs", {})
        super().__init__(**settings | {"use_listings_cache": False, "config_kwargs": config})

    async def _ls(self, path: str, **options: Any) -> list[dict[str, Any]]:
        bucket, _, key = self._strip_protocol(path).rstrip("/").partition("/")
        return await self._entries(bucket, key and f"{key}/")

    async def _entries(self, bucket: str, prefix: str) -> list[dict[str, Any]]:
        """With those after a doubled slash, which S3 takes for a folder with no name."""
        entries = await self._lsdir(bucket, prefix=prefix, refresh=True)
        if any(entry["type"] == "directory" and entry["name"] == f"{bucket}/{prefix}" for entry in entries):
            return entries + await self._entries(bucket, f"{prefix}/")
        return entries

    async def _find(self, path: str, **options: Any) -> dict[str, dict[str, Any]]:
        entries = await self._lsdir(self._strip_protocol(path).rstrip("/"), delimiter="")
        return {entry["name"]: entry for entry in entries}

    async def _file_info(self, path: str) -> dict[str, Any]:
        bucket, key, _ = self.split_path(path)
        if not key:
            return {"type": "directory"}
        found = await self._call_s3("head_object", self.kwargs, Bucket=bucket, Key=key, **self.req_kw)
        return found | {"type": "file", "size": found["ContentLength"]}

    async def _put_file(self, local: str, path: str, mode: str = "overwrite", **options: Any) -> None:
        part_bytes = max(UPLOAD_PART_BYTES, -(-os.path.getsize(local) // MAX_UPLOAD_PARTS))
        await super()._put_file(local, path, chunksize=part_bytes, mode=mode)

    ls = sync_wrapper(_ls)
    find = sync_wrapper(_find)
    file_info = sync_wrapper(_file_info)
    put_file = sync_wrapper(_put_file)
