"""The cache of compiled kernels, and their first calls, each in a new process."""

import os
import sys

import pytest
from helpers import run_ok

CALL = """
from tokenmill.kernels.ragged import Ragged
from tokenmill.kernels.utf8 import invalid_rows
def call(_=None):
    return invalid_rows(Ragged.from_bytes([b"a", b"\\xff"])).tolist()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "kept"), [("nbc", 0), ("nbc", 200), ("nbi", 0), ("nbi", 30)])
def test_a_damaged_file_is_a_miss_and_is_written_again(tmp_path, suffix, kept):
    command, environment = [sys.executable, "-c", f"{CALL}print(call())"], os.environ | {"NUMBA_CACHE_DIR": tmp_path}
    run_ok(command, env=environment)
    (file, *_) = tmp_path.rglob(f"*.{suffix}")
    os.truncate(file, kept)
    assert run_ok(command, env=environment).stdout == "[False, True]\n"
    assert file.stat().st_size > kept


@pytest.mark.slow
def test_no_thread_calls_a_kernel_while_a_numba_extension_loads(tmp_path):
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    (tmp_path / "plugin-1.dist-info/entry_points.txt").write_text("[numba_extensions]\ninit = plugin:init\n")
    (tmp_path / "plugin.py").write_text("import time\ndef init():\n    time.sleep(2)\n    print('loaded')\n")
    threads = "import concurrent.futures as f\nlist(f.ThreadPoolExecutor(4).map(lambda _: print(call()), range(4)))"
    program = f"import sys\nsys.path.append({str(tmp_path)!r})\n{CALL}{threads}"
    assert run_ok([sys.executable, "-c", program]).stdout.startswith("loaded")
