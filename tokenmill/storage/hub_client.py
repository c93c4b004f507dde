"""This module reads hf:// URLs. A file at a known commit is read with no call to the Hub's API, which allows few."""

import functools
import re
from typing import Any
from urllib.parse import quote, urlsplit

from huggingface_hub import HfApi, HfFileSystem, constants, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from .retries import BadReplyError

TIMEOUT_SECONDS = 60
PINNED = re.compile(r"hf://(?P<repository>[^@]+)@(?P<commit>[0-9a-f]{40})(?:/(?P<path>.*))?")
# The Hub sends a large file's readers to a signed URL. It limits its own requests, and not those.
_redirects: dict[str, str] = {}


class HubFiles(HfFileSystem):
    cachable = False  # `clients` keeps one for all threads, so that they share its listings

    def pin(self, url: str) -> str:
        """Return the same URL at the commit that its branch or tag is at now. A bucket has no commits."""
        if PINNED.fullmatch(url) or url.startswith("hf://buckets/"):
            return url
        found: Any = self.resolve_path(url)
        commit = HfApi().repo_info(found.repo_id, repo_type=found.repo_type, revision=found.revision).sha
        prefix = constants.REPO_TYPES_URL_PREFIXES.get(found.repo_type, "")
        return f"hf://{prefix}{found.repo_id}@{commit}/{found.path_in_repo}".rstrip("/")

    def forget(self, url: str) -> None:
        """Forget what is known of a place that can change."""
        if not PINNED.fullmatch(url):
            self.dircache.clear()

    def cat_file(self, path: str, start: int = 0, end: int = 0, **options: Any) -> bytes:
        if pinned := PINNED.fullmatch(path):
            address = f"{self.endpoint}/{pinned['repository']}/resolve/{pinned['commit']}/{quote(pinned['path'])}"
        else:
            address = self.url(path)
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        get = functools.partial(get_session().get, follow_redirects=True, timeout=TIMEOUT_SECONDS)
        reply = get(_redirects[address], headers=headers) if address in _redirects else None
        if reply is None or reply.status_code != 206:  # it may have expired
            reply = get(address, headers=build_hf_headers() | headers)
            hf_raise_for_status(reply)
            if pinned and reply.url.host != urlsplit(address).hostname:
                _redirects[address] = str(reply.url)
        if reply.status_code != 206:  # a mirror that ignores ranges
            return reply.content[start:end]
        if not reply.headers.get("Content-Range", f"bytes {start}-").startswith(f"bytes {start}-"):
            raise BadReplyError("the reply holds another range than was asked for")
        return reply.content
