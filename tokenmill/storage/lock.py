"""Two runs never write to one folder: on a disk a run holds a lock, and in a bucket a lease as well."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from ..errors import TokenmillError
from .retries import StoreError
from .store import Store, to_json, unique_name

logger = logging.getLogger(__name__)
RETRY_SECONDS = 0.2
RENEWAL_SECONDS = 3.0  # Google Cloud Storage takes one write a second to an object
LEASE_SECONDS = 30.0
LEASE_FILE = "lease.json"
HOLDER_FILE = "holder.json"  # a local file, by which a run knows the lease of one that was killed on this machine


@contextlib.contextmanager
def locked(hidden: Path, output: object, *, wait: bool) -> Iterator[None]:
    """Hold the lock in `hidden`, a stage's own folder for writing to `output`. Folders left empty are removed.

    Without `wait`, a lock that another run holds is an error.
    """
    created = [hidden, *(parent for parent in hidden.parents if not parent.exists())]
    lock = filelock.FileLock(hidden / "lock", blocking=False)
    while not _acquire(lock, hidden):
        if not wait:
            raise TokenmillError(_who_holds(hidden, output))
        time.sleep(RETRY_SECONDS)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            Path(lock.lock_file).unlink()  # while it is held: filelock gives up a lock on a file that has no name
        lock.release()
        with contextlib.suppress(OSError):
            for path in created:
                path.rmdir()


def _acquire(lock: filelock.BaseFileLock, hidden: Path) -> bool:
    try:
        hidden.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except (filelock.Timeout, FileNotFoundError) as error:  # the second if the holder has just removed its folder
        if isinstance(error, filelock.Timeout) or hidden.parent.exists():
            return False
        raise _unwritable(hidden, error) from None
    except OSError as error:
        raise _unwritable(hidden, error) from None
    return True


def _unwritable(hidden: Path, error: OSError) -> TokenmillError:
    return TokenmillError(f"Cannot write to {hidden.parent} ({error.strerror}). Choose a writable folder.")


def _who_holds(hidden: Path, output: object) -> str:
    # Where the file system has no flock, the lock is the file itself, and it outlives a run that is killed.
    if_stale = f"If no run is alive, on any machine, remove {hidden / 'lock'}."
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS", "1")
    if tasks != "1":
        return (
            f"Slurm started {tasks} tasks, and another of them may be writing to {output}. To share one job, "
            f"launch a task on each node that runs torchrun: srun --ntasks-per-node=1 torchrun ... {if_stale}"
        )
    return f"{_in_use(output)} {if_stale}"


def _in_use(output: object) -> str:
    return f"Another run is writing to {output}. Wait for it, or choose another folder."


@contextlib.contextmanager
def leased(hidden: Store, home: Store, output: object, *, wait: bool) -> Iterator[None]:
    """Hold the lease in `hidden`, a stage's own folder in a bucket. The caller holds the lock of its local `home`.

    The holder writes the lease anew every few seconds. Another run watches it, so no two clocks need agree: a lease
    that changes is live, and is an error without `wait`; one that stays the same for LEASE_SECONDS is taken over.
    """
    holder = (home.read_json(HOLDER_FILE) or {}).get("holder") or unique_name()
    home.write_json(HOLDER_FILE, {"holder": holder})
    is_over = threading.Event()

    def renew() -> None:
        while not is_over.wait(RENEWAL_SECONDS):
            with contextlib.suppress(StoreError):  # the run's own requests will meet a lasting one
                version, current = _read_lease(hidden)
                if current == holder:
                    _write_lease(hidden, holder, version)

    try:
        _take_lease(hidden, holder, output, wait=wait)
    except TokenmillError:
        home.remove(HOLDER_FILE)
        raise
    renewing = threading.Thread(target=renew, name="tokenmill-lease", daemon=True)
    renewing.start()
    try:
        yield
    finally:
        is_over.set()
        renewing.join()
        with contextlib.suppress(StoreError):
            if (hidden.read_json(LEASE_FILE) or {}).get("holder") == holder:
                hidden.remove(LEASE_FILE)
            home.remove(HOLDER_FILE)


def _take_lease(hidden: Store, holder: str, output: object, *, wait: bool) -> None:
    watched = None
    since = 0.0
    while True:
        version, current = _read_lease(hidden)
        has_expired = version == watched and time.monotonic() > since + LEASE_SECONDS
        if version is None or current == holder or has_expired:
            if _write_lease(hidden, holder, version):
                return
        elif watched is None:
            logger.info("Another run holds %s. Watching for up to %d s whether it is alive.", output, LEASE_SECONDS)
        elif version != watched and not wait:
            raise TokenmillError(_in_use(output))
        if version != watched:
            watched, since = version, time.monotonic()
        time.sleep(RENEWAL_SECONDS / 4)


def _read_lease(hidden: Store) -> tuple[str | None, str | None]:
    """Return the lease's version and its holder, which are None where there is no lease."""
    info = hidden.file_info(LEASE_FILE)
    return (info.version, (hidden.read_json(LEASE_FILE) or {}).get("holder")) if info else (None, None)


def _write_lease(hidden: Store, holder: str, version: str | None) -> bool:
    return hidden.write_if(LEASE_FILE, to_json({"holder": holder, "renewal": unique_name()}), version)
