"""Compile kernels, cache their machine code, and tell when work is too small to wait for that.

Kernels release the GIL and never allocate: their callers own every array. That lets numba's reference
counting stay off, which would otherwise cost two atomic operations for each array passed to a helper.
"""

import contextlib
import functools
import hashlib
import logging
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, config, entrypoints

logger = logging.getLogger(__name__)
Function = TypeVar("Function", bound=Callable[..., Any])
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_settings: Any = config  # numba fills this module at run time
# numba would load its extensions, such as awkward's, at the first call, which is not safe beside another thread's.
entrypoints.init_all()
SMALL_WORK_BYTES = 2_000_000  # the libraries take a second for this, and compiling takes several
LEAST_CALL_BYTES = 1000  # what a call counts for at least, so that a loop of short ones soon gets the kernel
_work_bytes: Counter[Any] = Counter()  # that each kernel has been asked about
_always_compile = False


@functools.cache
def cache_folder() -> str | None:
    """Return a folder of the user's own, named for the source of all kernels; None if it cannot be written.

    numba notices a change to a kernel's own file only, not to a helper inlined from another file.
    """
    digest = hashlib.sha256(f"{numba.__version__} {_settings.BOUNDSCHECK}".encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    try:
        root = _settings.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(root, "tokenmill", f"kernels-{digest.hexdigest()[:16]}")
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return str(folder) if os.access(folder, os.W_OK) else None


class _LoadingContext:
    """numba's target context, for loading a cached kernel: that needs none of the compiler, which `refresh` imports."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def refresh(self) -> None:
        pass


class _QuickCache(caching.FunctionCache):
    """numba's cache of one kernel, in which a damaged file is a miss and a full disk is no error."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            loaded = super().load_overload(sig, _LoadingContext(target_context))
        except Exception:  # a cut or garbled pickle can raise anything
            with contextlib.suppress(OSError):
                self.flush()
            loaded = None
        # Two processes that compile different signatures at once can give them the same file.
        if loaded and loaded.signature.args == tuple(sig):
            return loaded
        _explain_the_pause()
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(sig, data)


def kernel(function: Function, *, holds_gil: bool = False) -> Function:
    """Compile a function that Python calls, when it is first called, and keep the machine code on disk."""
    compiled: Any = numba.njit(**_OPTIONS | {"nogil": not holds_gil})(function)
    folder = cache_folder()
    if folder:
        usual = _settings.CACHE_DIR
        _settings.CACHE_DIR = folder
        try:
            compiled._cache = _QuickCache(function)
        finally:
            _settings.CACHE_DIR = usual
    return cast(Function, compiled)


def helper(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inline(function: Function) -> Function:
    """Compile a helper into each of its callers."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


def is_small_work(compiled: Any, size: int) -> bool:
    """Return whether a kernel is not compiled yet, and its work so far, with `size` more bytes, is not worth the wait.

    The caller then gets the same result from Python or from the `tokenizers` library.
    """
    if _always_compile or compiled.overloads or is_cached(compiled):
        return False
    _work_bytes[compiled] += max(size, LEAST_CALL_BYTES)
    if _work_bytes[compiled] > SMALL_WORK_BYTES:
        _explain_the_pause()
    return _work_bytes[compiled] <= SMALL_WORK_BYTES


def always_compile() -> None:
    """Run the kernels from now on in this process, however small the work is."""
    global _always_compile
    _always_compile = True
    if not cache_folder():
        _explain_the_pause()


@functools.cache
def is_cached(compiled: Any) -> bool:
    """Return whether an earlier run left a kernel's machine code on disk."""
    name = f"{compiled.__module__.rpartition('.')[2]}.{compiled.__name__}"
    return bool(cache_folder()) and any(Path(compiled.stats.cache_path).glob(f"{name}-*.nbi"))


@functools.cache
def _explain_the_pause() -> None:
    if cache_folder():
        logger.info("Compiling the kernels. This takes some seconds, the first time only.")
    else:
        logger.info("Compiling the kernels. To keep them between runs, set NUMBA_CACHE_DIR to a writable folder.")
