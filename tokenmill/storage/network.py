"""Requests wait and sometimes fail, so many run at once on threads, and a transient failure is retried.

boto3 retries its own requests. What fails for good is worded as a `StoreError` with no credential in it.
"""

import collections
import errno
import functools
import itertools
import logging
import os
import random
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ..errors import TokenmillError
from .locations import shown

logger = logging.getLogger(__name__)
Item = TypeVar("Item")
Result = TypeVar("Result")
MAX_REQUESTS = 32
ATTEMPTS = 7
FIRST_WAIT_SECONDS = 0.25  # it doubles, so the attempts span a quarter of a minute
MAX_TOLD_SECONDS = 900
TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
# By name, since each client has its own: aiohttp's, httpx's, requests', urllib3's, botocore's and gcsfs's.
_TRANSIENT_ERRORS = {
    *("ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError", "TransportError"),
    *("ChunkedEncodingError", "HTTPClientError", "IncompleteReadError", "FlexibleChecksumError", "ChecksumError"),
    "ProtocolError",
}
_LASTING_ERRORS = {"OfflineModeIsEnabled", "SSLCertVerificationError"}


class StoreError(TokenmillError):
    """A request failed for good. It says nothing about the data."""


class BadReplyError(ConnectionError):
    """A reply claims success, and does not hold what was asked for."""


def with_retries(call: Callable[[], Result], needs_retry: Callable[[BaseException], bool] | None = None) -> Result:
    """Retry a call after a transient failure, waiting as long as the server says, or else longer each time."""
    import tenacity  # a local run never gets here

    stop = tenacity.stop_after_attempt(ATTEMPTS)
    retry = tenacity.retry_if_exception(needs_retry or is_transient)
    return tenacity.Retrying(retry=retry, stop=stop, wait=_wait, reraise=True)(call)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and those that led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def kinds_of(error: BaseException) -> set[str]:
    """Return the names of the classes of an error and its causes, and S3's code for it, such as RequestTimeout."""
    replies = (getattr(cause, "response", None) for cause in causes(error))
    codes = {reply.get("Error", {}).get("Code", "") for reply in replies if isinstance(reply, dict)}
    return codes | {kind.__name__ for cause in causes(error) for kind in type(cause).__mro__}


def status_of(error: BaseException) -> int | None:
    return _reply_of(error)[0]


def is_transient(error: BaseException) -> bool:
    """Say whether another try may succeed, as after a timeout, a lost connection or HTTP 503."""
    kinds = kinds_of(error)
    if isinstance(error, TokenmillError) or kinds & _LASTING_ERRORS:
        return False
    status = status_of(error)
    if status is not None and status >= 400:
        return status in TRANSIENT_STATUSES or "RequestTimeout" in kinds
    return bool(kinds & _TRANSIENT_ERRORS)


def explain(error: Exception, url: str, done: str) -> Exception:
    """Return the error to raise for a request that has failed. `done` completes "The file cannot be"."""
    if isinstance(error, StoreError):
        return error
    if _is_missing(error) and done != "written":
        return not_found(url)
    return StoreError(f"{shown(url)} cannot be {done} ({_cause_of(error)}). {_remedy(error, url)}")


def not_found(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), shown(url))


def unless_missing(call: Callable[[], Result]) -> Result | None:
    """Return what a request gives, or None if there is no such file."""
    try:
        return call()
    except Exception as error:
        if _is_missing(error):
            return None
        raise


def _is_missing(error: Exception) -> bool:
    return (isinstance(error, FileNotFoundError) or status_of(error) == 404) and not is_transient(error)


def _cause_of(error: Exception) -> str:
    """Word an error without a server's own words, which may quote a key, and without any query."""
    if (status := status_of(error)) and status >= 400:
        return f"HTTP {status}"
    said = re.sub(r"\?\S+", "", shown(" ".join(str(error).split())))
    return said[:200].rstrip(".") or type(error).__name__


def _remedy(error: Exception, url: str) -> str:
    if "OfflineModeIsEnabled" in kinds_of(error):
        return "Unset HF_HUB_OFFLINE."
    if kinds_of(error) & {"NoCredentialsError", "ProfileNotFound"}:
        return "Set up AWS credentials, or for a public bucket set FSSPEC_S3_ANON=true."
    if isinstance(error, BadReplyError):
        return "The file has changed during the run, or the store is failing. Run the same command again."
    if is_transient(error):
        return "It was tried several times. Check the network and the endpoint, then run the same command to resume."
    if isinstance(error, PermissionError) or status_of(error) in (401, 403):
        return "Run `hf auth login`." if url.startswith("hf://") else "Check the credentials, and what they allow."
    return "Check the URL, and that its bucket or repository exists."


def _reply_of(error: BaseException | None) -> tuple[int | None, Any]:
    """Return the status and the headers of the reply that an error is about."""
    for cause in causes(error):
        reply = getattr(cause, "response", None)
        if isinstance(reply, dict):  # botocore
            about = reply.get("ResponseMetadata", {})
            return about.get("HTTPStatusCode"), about.get("HTTPHeaders", {})
        if reply is not None:  # httpx and requests
            return reply.status_code, reply.headers
        if isinstance(cause, OSError) and str(cause).startswith("Forbidden"):  # gcsfs keeps no more of a 403
            return 403, {}
        status = getattr(cause, "status", None) or getattr(cause, "code", None)  # aiohttp and gcsfs
        if isinstance(status, int):
            return status, getattr(cause, "headers", None) or {}
    return None, {}


def _wait(state: Any) -> float:
    _, headers = _reply_of(state.outcome.exception())
    told = re.fullmatch(r"(\d+)", headers.get("retry-after", ""))
    told = told or re.search(r"\br=0; *t=(\d+)", headers.get("ratelimit", ""))  # the Hub's: none left, for t seconds
    if told is None:
        return FIRST_WAIT_SECONDS * (2 ** (state.attempt_number - 1) + random.random())
    seconds = min(int(told[1]), MAX_TOLD_SECONDS)
    logger.info("The server asks for a pause of %d s.", seconds)
    return seconds + FIRST_WAIT_SECONDS


def thread_map(call: Callable[[Item], Result], items: Iterable[Item], at_once: int = MAX_REQUESTS) -> Iterator[Result]:
    """Yield each item's result in order, with that many calls started ahead on threads."""
    waiting = iter(items)
    pool = ThreadPoolExecutor(at_once, "tokenmill-request")
    try:
        started = collections.deque(pool.submit(call, item) for item in itertools.islice(waiting, at_once))
        while started:
            result = started.popleft().result()
            started.extend(pool.submit(call, item) for item in itertools.islice(waiting, 1))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)


def map_for(paths: Iterable[str]) -> Callable[..., Iterator[Any]]:
    """Return the `map` for calls about these files: `thread_map` if any is behind a URL."""
    return thread_map if any("://" in path for path in paths) else map


def for_each(call: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Make a call for each item on threads, and wait for them all."""
    collections.deque(thread_map(call, items), maxlen=0)


def prefetch_first(items: Iterator[Item]) -> Iterator[Item]:
    """Return the same items, of which the first is made now, on this thread."""
    return itertools.chain(list(itertools.islice(items, 1)), items)


def background() -> ThreadPoolExecutor:
    """Return the pool for single requests that start no others."""
    return _pool_of(os.getpid())


@functools.cache
def _pool_of(process: int) -> ThreadPoolExecutor:
    """A forked process inherits a pool, and none of its threads."""
    return ThreadPoolExecutor(2 * MAX_REQUESTS, "tokenmill-fetch")
