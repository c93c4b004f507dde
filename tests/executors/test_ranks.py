"""Real ranks, on loopback, against a run on threads."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile

import pytest
from clusters import script, shares
from helpers import (
    LOOPBACK,
    ROOT,
    SCRIPTS,
    command_line,
    encode,
    free_port,
    run,
    run_command,
    run_ok,
    snapshot,
    torchrun,
    watched,
    write_jsonl,
)


def accelerate_launch(python):
    """The command in the docs."""
    (words,) = re.findall(r"^accelerate (launch .*?) run_", (ROOT / "docs/clusters.md").read_text(), re.MULTILINE)[:1]
    return [python.with_name("accelerate"), *words.split(), "--main_process_port", free_port()]


@pytest.mark.parametrize("launcher", [torchrun, accelerate_launch])
def test_two_ranks_give_the_local_result(tmp_path, job, full_python, launcher):
    for name, summary in (("train", "Trained 600"), ("encode", "Encoded")):
        finished = run_ok([*launcher(full_python), *script(name, job, tmp_path)], env=LOOPBACK)
        assert shares(finished.stderr).keys() == {"rank 0", "rank 1"}
        assert finished.stdout.count(summary) == finished.stderr.count("Engine: native") == 1
    assert snapshot(tmp_path) == job[1]


def test_two_ranks_share_a_validation(tmp_path, job, full_python):
    shutil.copytree(job[0].with_name("local"), tmp_path / "out")
    finished = run_ok([*torchrun(full_python), *script("validate", job, tmp_path / "out")], env=LOOPBACK)
    assert shares(finished.stderr).keys() == {"rank 0", "rank 1"}
    assert finished.stdout.count("All 20 checks passed") == 1


def test_ranks_with_no_shared_disk_work_through_a_bucket(tmp_path, job, full_python, bucket):
    """/proc/self/cwd is another folder for each rank."""
    corpus = bucket.put("a.jsonl", job[0].with_name("a.jsonl").read_bytes())
    shared = {"train_file": corpus, "val_fraction": 0.1, "deduplicate": True, "shuffle": True, "shard_tokens": 300_000}
    (tmp_path / "args.json").write_text(json.dumps(shared | {"vocab_size": 400, "max_train_bytes": 900_000}))
    for name in SCRIPTS:
        assert run_command(name, [str(tmp_path / "args.json"), "--output_dir", str(tmp_path / "out")], "test") == 0
        words = [ROOT / SCRIPTS[name], tmp_path / "args.json", "--output_dir", f"{bucket.url}/out"]
        folders = [tempfile.mkdtemp(dir=tmp_path) for _ in range(2)]
        main, other = start_ranks(
            full_python, [*words, "--cache_dir", folders[0], "--work_dir", "/proc/self/cwd/work"], folders
        )
        said = main.communicate(timeout=300)[1]
        assert (main.returncode, other.wait(timeout=60)) == (0, 0), said
        assert shares(said).keys() == {"rank 0", "rank 1"}
    assert bucket.snapshot("out") == snapshot(tmp_path / "out")


def test_a_killed_local_run_resumes_on_two_ranks(tmp_path, job, full_python):
    run_ok(command_line("train", job[0], output_dir=tmp_path))
    killed = watched("encode", tmp_path, 25)
    assert run([*killed[:5], job[0], *killed[5:]]).returncode == -signal.SIGKILL
    assert "Resuming" in run_ok([*torchrun(full_python), *script("encode", job, tmp_path)], env=LOOPBACK).stderr
    assert snapshot(tmp_path) == job[1]


def test_a_rank_that_fails_ends_the_job_with_its_message(tmp_path, full_python):
    good, bad = write_jsonl(tmp_path / "a.jsonl", ["fine"]), tmp_path / "b.jsonl"
    bad.write_text('{"text": "fine"}\n{"text": 7}\n')
    sources = json.dumps(
        [{"name": path.stem, "train_file": str(path)} for path in (good, bad)]
    )  # a chunk for each rank
    words = [ROOT / SCRIPTS["train"], "--sources", sources, "--output_dir", tmp_path / "out"]
    finished = run([*torchrun(full_python), *words], env=LOOPBACK)
    assert finished.returncode != 0
    assert finished.stderr.count(f'error: {bad}, line 2: "text" is a number') == 1


def start_ranks(python, words, folders):
    group = LOOPBACK | os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [
        subprocess.Popen(
            [python, *map(str, words)],
            env=group | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            cwd=folder,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, folder in enumerate(folders)
    ]


def run_on_two_ranks(python, program, *words):
    for rank in start_ranks(python, ["-c", program, *words], [ROOT, ROOT]):
        said = rank.communicate(timeout=300)[1]
        assert rank.returncode == 0, said


def test_ranks_that_do_not_share_the_folder_get_a_clear_error(tmp_path, job, full_python):
    (tmp_path / "elsewhere").mkdir()
    words = script("train", job, "/proc/self/cwd/out")  # one path, and another folder for each process
    main, other = start_ranks(full_python, words, [tmp_path, tmp_path / "elsewhere"])
    assert "does not see the folder /proc/self/cwd/out" in main.communicate(timeout=300)[1]
    assert (main.returncode, "error" in other.communicate(timeout=60)[1]) == (2, False)


# A job whose corpus calls `during` on the main rank, while the other one waits for work.
JOB = """
import contextlib, datetime, os, pathlib, sys, time, tokenmill, torch.distributed as dist
def job(during):
    paths = {"tokenizer_name": sys.argv[1], "output_dir": sys.argv[2], "overwrite_output_dir": True}
    arguments = tokenmill.EncodeArguments(executor="accelerate", num_workers=1, **paths)
    return tokenmill.encode_corpus(arguments, dataset=(during() or "text" for _ in range(1))).train_documents
"""


def test_a_rank_outwaits_the_default_time_out_but_not_a_dead_main_rank(tmp_path, trained, full_python):
    program = """
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
assert job(lambda: None) == 1
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
assert job(lambda: time.sleep(3)) == 1
print("outwaited", file=sys.stderr)
job(lambda: os._exit(0))
"""
    main, other = start_ranks(full_python, ["-c", JOB + program, trained, tmp_path], [ROOT, ROOT])
    assert re.search(r"outwaited.*TokenmillError: Another rank has stopped", other.communicate(timeout=300)[1], re.S)
    main.communicate(timeout=60)
    assert main.returncode == 0


@pytest.mark.slow
def test_a_streamed_run_that_was_killed_resumes_on_two_ranks(tmp_path, trained, job, full_python):
    options = {"tokenizer_name": trained, "train_file": job[0].with_name("a.jsonl"), "shard_tokens": 200_000}
    encode(tmp_path / "local", **options)
    assert run(watched("encode", tmp_path / "out", 25, **options)).returncode == -signal.SIGKILL
    words = command_line("encode", output_dir=tmp_path / "out", **options)[1:]
    assert "Resuming" in run_ok([*torchrun(full_python), *words], env=LOOPBACK).stderr
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "local")


@pytest.mark.slow
def test_a_function_runs_on_whichever_ranks_call_it(tmp_path, trained, corpus, full_python):
    program = """
import sys, torch.distributed as dist, tokenmill
dist.init_process_group("gloo")
def encode(name, **more):
    paths = {"train_file": sys.argv[1], "tokenizer_name": sys.argv[2], "output_dir": f"{sys.argv[3]}/{name}"}
    return tokenmill.encode_corpus(tokenmill.EncodeArguments(**paths, **more)).train_tokens
if dist.get_rank() == 0:
    encode("one")
dist.barrier()
expected = len(tokenmill.load_tokens(f"{sys.argv[3]}/one").train)
assert encode("each") == encode("shared", executor="accelerate") == expected
dist.destroy_process_group()
"""
    run_on_two_ranks(full_python, program, corpus, trained, tmp_path)
    assert snapshot(tmp_path / "one") == snapshot(tmp_path / "each") == snapshot(tmp_path / "shared")


def test_a_call_stops_its_gloo_threads_and_leaves_the_caller_s_group_working(tmp_path, trained, full_python):
    """One that is still at work as Python exits aborts the process."""
    program = """
def gloo_threads():
    time.sleep(1)  # a thread names itself once it runs
    return [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")].count("pt_gloo_runloop\\n")
dist.init_process_group("gloo")
before, during = gloo_threads(), []
job(lambda: during.append(gloo_threads()))
assert dist.get_rank() or during[0] > before
with contextlib.suppress(ZeroDivisionError, tokenmill.TokenmillError):
    job(lambda: 1 / 0)
assert gloo_threads() == before
dist.barrier()
dist.destroy_process_group()
"""
    run_on_two_ranks(full_python, JOB + program, trained, tmp_path)


@pytest.mark.slow
def test_mpi_ranks_with_no_address_get_a_message(tmp_path, corpus, full_python):
    words = command_line("train", train_file=corpus, output_dir=tmp_path)[1:]
    finished = run([full_python, *words], env=LOOPBACK | {"PMI_SIZE": "2", "PMI_RANK": "0"})
    assert (finished.returncode, "Traceback" in finished.stderr) == (2, False)
    assert "set MASTER_ADDR" in finished.stderr
