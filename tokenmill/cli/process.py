"""Set up the process around a command: choose which one to run, handle signals, and exit with its code."""

import contextlib
import gc
import io
import os
import signal
import sys
import threading
from types import FrameType
from typing import NoReturn

from tqdm import tqdm

from .. import __version__
from ..cores import YOUNG_OBJECTS
from .commands import BAD_INPUT, DESCRIPTIONS, DONE, run_command

CRASHED = 70  # EX_SOFTWARE, since 1 means that a check failed


def main() -> NoReturn:
    """Run `tokenmill COMMAND ...`, or list the commands."""
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    if name in DESCRIPTIONS:
        _run(name, sys.argv[2:], f"tokenmill {name}")
    if name == "--version":
        print(f"tokenmill {__version__}")
        sys.exit(DONE)
    wants_help = name in ("-h", "--help")
    lines = ["usage: tokenmill COMMAND [ARGS.json] [--flag value ...]", ""]
    lines += [f"  {key:<10}{description}" for key, description in DESCRIPTIONS.items()]
    print(*lines, "", "See `tokenmill COMMAND --help`.", sep="\n", file=sys.stdout if wants_help else sys.stderr)
    sys.exit(DONE if wants_help else BAD_INPUT)


def run_script(name: str) -> NoReturn:
    """Run one command as a script of its own, as in `python run_encode.py ...`."""
    _run(name, sys.argv[1:], os.path.basename(sys.argv[0]))


def _stop(number: int, frame: FrameType | None) -> None:
    # Output is safe against a kill at any moment, so there is nothing to tidy first.
    message = f"\nStopped by {signal.Signals(number).name}. Run the same command again to resume.\n"
    with contextlib.suppress(OSError):
        os.write(2, message.encode())
    os._exit(128 + number)


def _run(name: str, argv: list[str], prog: str) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # nothing here uses BLAS, whose threads spin as they start
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is missing, which is no matter
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which Python 3.14 reports as leaked after os._exit
    gc.set_threshold(YOUNG_OBJECTS)
    codes: list[int] = []
    # Python runs signal handlers on the main thread only, and never inside a kernel, so that thread only waits.
    job = threading.Thread(target=lambda: codes.append(run_command(name, argv, prog)))
    job.start()
    while job.is_alive():
        job.join(0.2)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    # Arrow's threads can abort the interpreter while it shuts down, which would turn success into a crash.
    os._exit(codes[0] if codes else CRASHED)
