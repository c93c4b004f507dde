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
from numba.core import caching, compiler, compiler_lock, config, entrypoints, registry, sigutils

logger = logging.getLogger(__name__)
Function = TypeVar("Function", bound=Callable[..., Any])
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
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


class _NoReferenceCounts(compiler.Compiler):
    """This is numba's compiler, with its runtime for allocating and counting references turned off."""

    def __init__(self, typing: Any, target: Any, library: Any, args: Any, returns: Any, flags: Any, local: Any) -> None:
        flags.nrt = False
        super().__init__(typing, target, library, args, returns, flags, local)


class _Kernel(registry.CPUDispatcher):
    """This is a numba function with a cache on disk, in which a damaged file is a miss and a full disk is no error."""

    disk: Any = None

    def compile(self, sig: Any) -> Any:
        args = tuple(sigutils.normalize_signature(sig)[0])
        with compiler_lock.global_compiler_lock:
            if args not in self.overloads and not (self.disk and self._load(args)):
                _explain_the_pause()
                super().compile(sig)
                with contextlib.suppress(Exception):  # as where there is no cache
                    self.disk.save_overload(args, self.overloads[args])
            return self.overloads[args].entry_point

    def _load(self, args: tuple) -> bool:
        try:
            # Machine code needs none of the compiler, which `refresh` takes a quarter of a second to import.
            loaded = self.disk.load_overload(args, self.targetctx.subtarget(refresh=lambda: None))
        except Exception:  # a cut or garbled pickle can raise anything
            with contextlib.suppress(OSError):
                self.disk.flush()
            return False
        # Two processes that compile different signatures at once can give them the same file.
        if not loaded or loaded.signature.args != args:
            return False
        self.targetctx.insert_user_function(loaded.entry_point, loaded.fndesc, [loaded.library])
        self.add_overload(loaded)
        return True


def kernel(function: Function, *, holds_gil: bool = False) -> Function:
    """Compile a function that Python calls, when it is first called, and keep the machine code on disk."""
    options = _OPTIONS | {"nopython": True, "nogil": not holds_gil}
    compiled = _Kernel(function, targetoptions=options, pipeline_class=_NoReferenceCounts)
    if folder := cache_folder():
        usual, _settings.CACHE_DIR = _settings.CACHE_DIR, folder
        try:
            compiled.disk = caching.FunctionCache(function)
        finally:
            _settings.CACHE_DIR = usual
    return cast(Function, compiled)


def helper(function: Function, **options: Any) -> Function:
    """Compile a function that only kernels call."""
    return cast(
        Function, numba.njit(no_cpython_wrapper=True, pipeline_class=_NoReferenceCounts, **_OPTIONS | options)(function)
    )


def inline(function: Function) -> Function:
    """Compile a helper into each of its callers."""
    return helper(function, forceinline=True)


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


@functools.cache
def is_cached(compiled: Any) -> bool:
    """Return whether an earlier run left a kernel's machine code on disk."""
    name = f"{compiled.__module__.rpartition('.')[2]}.{compiled.__name__}"
    return bool(compiled.disk) and any(Path(compiled.disk.cache_path).glob(f"{name}-*.nbi"))


@functools.cache
def _explain_the_pause() -> None:
    if cache_folder():
        logger.info("Compiling the kernels. This takes some seconds, the first time only.")
    else:
        logger.info("Compiling the kernels. To keep them between runs, set NUMBA_CACHE_DIR to a writable folder.")
