"""Start the `job` fixture's scripts, and read who did their work."""

import re

from helpers import ROOT, SCRIPTS


def script(name, job, output, *flags):
    return [ROOT / SCRIPTS[name], job[0], "--output_dir", output, *flags]


def shares(log):
    """{"rank 0": 12, ...}"""
    (line,) = re.findall(r"Work items: (.*)\.", log)
    return {worker: int(count) for count, worker in re.findall(r"(\d+) on (\w+ \w+)", line)}
