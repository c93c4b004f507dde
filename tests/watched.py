"""Run the command line under watch: `watched.py KILL_AT FOLDER COMMAND ...`.

It gets SIGKILL just before its change number KILL_AT to the files in FOLDER, and prints each change on the
way. Any use of the network beyond loopback is printed and refused.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
kill_at, folder = int(sys.argv.pop(1)), sys.argv.pop(1)
changes = itertools.count(1)


def watch(event, args):
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = args[0] if event == "socket.getaddrinfo" else args[1][0]
        if host != "127.0.0.1":
            os.write(1, f"NETWORK {host}\n".encode())
            raise OSError("no network in this test")
    is_change = event in ("os.rename", "os.remove") or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
    if is_change and str(args[0]).startswith(folder):
        os.write(1, f"CHANGE {event} {args[0]}\n".encode())
        if next(changes) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(watch)
from tokenmill.cli.process import main  # noqa: E402

main()
