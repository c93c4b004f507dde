"""Run a command on some cores, as in `timed.py 2 COMMAND ...`, then print its seconds, peak GB and CPU seconds.

A child's peak starts from its parent's size, so the parent must be as small as this.
"""

import os
import sys
import time

if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(f"\n{[time.perf_counter() - started, peak_bytes / 1e9, usage.ru_utime + usage.ru_stime]}")
sys.exit(os.waitstatus_to_exitcode(status))
