"""Keep two runs from writing to one folder."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from ..errors import TokenmillError

RETRY_SECONDS = 0.2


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
            Path(lock.lock_file).unlink()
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
    if not Path(lock.lock_file).exists():  # we locked a file that a finishing run had just removed
        lock.release()
    return lock.is_locked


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
    return f"Another run is writing to {output}. Wait for it, or choose another folder. {if_stale}"
