"""The cache of compiled kernels, and their first calls, each in a new process."""

import os
import sys

import pytest
from helpers import ROOT, command_line, make_documents, run_ok, snapshot, write_jsonl

CALL = """
from tokenmill.kernels.ragged import Ragged
from tokenmill.kernels.utf8 import invalid_rows
from tokenmill.kernels.jit import always_compile
always_compile()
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


def outputs(folder, corpus, cache):
    """Train and encode with the scripts. Returns what they wrote, and whether they compiled anything."""
    environment = os.environ | {"NUMBA_CACHE_DIR": cache, "XDG_CACHE_HOME": folder.with_name(f"{folder.name}-cache")}
    commands = [command_line("train", vocab_size=3000), command_line("encode", shuffle=True)]
    said = [
        run_ok([*each, "--train_file", corpus, "--output_dir", folder], env=environment).stderr for each in commands
    ]
    return {name: sha for name, sha in snapshot(folder).items() if "word_counts" not in name}, "Compiling" in "".join(
        said
    )


@pytest.mark.slow
def test_a_small_first_job_compiles_nothing_and_after_compiling_ahead_no_job_does(tmp_path):
    cache = tmp_path / "kernels"
    small = write_jsonl(tmp_path / "small.jsonl", [*make_documents(2000), "a <|endoftext|> b", " "])
    first = outputs(tmp_path / "first", small, cache)
    assert (first[1], list(cache.rglob("*.nbc"))) == (False, [])
    run_ok([sys.executable, "-m", "tokenmill", "compile"], env=os.environ | {"NUMBA_CACHE_DIR": cache})
    assert outputs(tmp_path / "later", small, cache) == first
    assert not outputs(tmp_path / "large", write_jsonl(tmp_path / "large.jsonl", make_documents(20_000)), cache)[1]


@pytest.mark.slow
def test_kernels_run_with_no_folder_to_cache_them_in(tmp_path):
    (tmp_path / "file").touch()
    script = "import logging; logging.basicConfig(level='INFO')\n"
    script += "from tokenmill.kernels.jit import always_compile; always_compile()\n"
    script += "from tokenmill.kernels.utf8 import *; print(invalid_rows(Ragged.from_bytes([b'\\xff'])))"
    finished = run_ok(
        [sys.executable, "-c", script], env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "file")}, cwd=ROOT
    )
    assert (finished.stdout, "set NUMBA_CACHE_DIR" in finished.stderr) == ("[ True]\n", True)
