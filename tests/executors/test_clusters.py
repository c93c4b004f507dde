"""Real ranks, Ray nodes and worker processes, on loopback, against a run on threads."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from helpers import (
    LOOPBACK,
    ROOT,
    SCRIPTS,
    command_line,
    encode,
    free_port,
    make_documents,
    run,
    run_ok,
    snapshot,
    torchrun,
    train,
    validate,
    watched,
    write_jsonl,
)

from tokenmill import TokenmillError
from tokenmill.cli.commands import run_command
from tokenmill.executors import local, remote
from tokenmill.storage.folder import Folder

CLUSTER = LOOPBACK | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A JSON file that takes every kind of task, and what a local run makes of it."""
    folder = tmp_path_factory.mktemp("job")
    write_jsonl(folder / "dataset/train.jsonl", make_documents(1500, seed=1))
    sources = [
        {"name": "files", "weight": 3, "train_file": str(write_jsonl(folder / "a.jsonl", make_documents(6000)))},
        {"name": "dataset", "weight": 1, "dataset_name": str(folder / "dataset"), "cache_dir": str(folder / "cache")},
    ]
    shared = {"sources": sources, "val_fraction": 0.1}
    training, encoding = {"vocab_size": 600, "max_train_bytes": 1_200_000}, {"shuffle": True, "shard_tokens": 200_000}
    (folder / "args.json").write_text(json.dumps(shared | training | encoding | {"show_progress": False}))
    train(folder / "local", **shared, **training)
    encode(folder / "local", **shared, **encoding)
    return folder / "args.json", snapshot(folder / "local")


def script(name, job, output, *flags):
    return [ROOT / SCRIPTS[name], job[0], "--output_dir", output, *flags]


def shares(log):
    """{"rank 0": 12, ...}"""
    (line,) = re.findall(r"Work items: (.*)\.", log)
    return {worker: int(count) for count, worker in re.findall(r"(\d+) on (\w+ \w+)", line)}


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
    assert finished.stdout.count("All 18 checks passed") == 1


def test_ranks_with_no_shared_disk_work_through_a_bucket(tmp_path, job, full_python, bucket):
    """/proc/self/cwd is another folder for each rank."""
    corpus = bucket.put("a.jsonl", job[0].with_name("a.jsonl").read_bytes())
    shared = {"train_file": corpus, "val_fraction": 0.1, "deduplicate": True, "shuffle": True, "shard_tokens": 300_000}
    (tmp_path / "args.json").write_text(json.dumps(shared | {"vocab_size": 400, "max_train_bytes": 900_000}))
    for name in SCRIPTS:
        assert run_command(name, [str(tmp_path / "args.json"), "--output_dir", str(tmp_path / "out")], "test") == 0
        words = [ROOT / SCRIPTS[name], tmp_path / "args.json", "--output_dir", f"{bucket.url}/out"]
        folders = [tempfile.mkdtemp(dir=tmp_path) for _ in range(2)]
        main, other = start_ranks(full_python, [*words, "--work_dir", "/proc/self/cwd/work"], folders)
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
    sources = json.dumps([{"name": path.stem, "train_file": str(path)} for path in (good, bad)])  # a unit for each rank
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


def test_ranks_that_do_not_share_the_folder_get_a_clear_error(tmp_path, job, full_python):
    (tmp_path / "elsewhere").mkdir()
    words = script("train", job, "/proc/self/cwd/out")  # one path, and another folder for each process
    main, other = start_ranks(full_python, words, [tmp_path, tmp_path / "elsewhere"])
    assert "does not see the folder /proc/self/cwd/out" in main.communicate(timeout=300)[1]
    assert (main.returncode, "error" in other.communicate(timeout=60)[1]) == (2, False)


def test_a_rank_outwaits_the_default_time_out_but_not_a_dead_main_rank(tmp_path, full_python):
    program = """
import datetime, os, time, torch.distributed as dist
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
from tokenmill.executors.ranks import Ranks
with Ranks(1) as ranks:
    assert ranks.run(lambda executor: time.sleep(3) or 7) == 7
    ranks.run(lambda executor: os._exit(0))
"""
    main, other = start_ranks(full_python, ["-c", program], [ROOT, ROOT])
    assert "TokenmillError: Another rank has stopped" in other.communicate(timeout=300)[1]
    main.communicate(timeout=60)
    assert main.returncode == 0


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ({"WORLD_SIZE": "2", "RANK": "1"}, {"executor": "accelerate"}, r"ranks needs accelerate.*\[distributed\]"),
        ({"WORLD_SIZE": "2", "RANK": "0"}, {"executor": "ray"}, "Run the script once"),
        ({}, {"ray_address": "auto"}, r"needs ray.*\[ray\]"),
        ({}, {"ray_address": "auto", "executor": "local"}, "has no use"),
    ],
)
def test_no_process_does_the_job_alone_by_mistake(tmp_path, corpus, monkeypatch, variables, options, message):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(TokenmillError, match=message):
        train(tmp_path / "out", train_file=corpus, **options)
    assert not (tmp_path / "out").exists()


@pytest.fixture
def ray_address(full_python, bucket):
    address, folder, nodes = (
        f"127.0.0.2:{free_port()}",
        tempfile.mkdtemp(prefix="ray"),
        [],
    )  # its sockets need a short path
    head = ["--head", f"--port={address.partition(':')[2]}", "--include-dashboard=false", f"--temp-dir={folder}"]
    try:
        for host, role in enumerate((head, [f"--address={address}"]), 2):  # Ray takes 127.0.0.1 for "my own address"
            size = ["--num-cpus=1", "--object-store-memory=100000000", f"--node-ip-address=127.0.0.{host}"]
            command = [full_python.with_name("ray"), "start", *role, *size, "--disable-usage-stats", "--block"]
            environment = CLUSTER | bucket.store.environment | {"PYTHONUNBUFFERED": "1"}
            nodes.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, start_new_session=True))
            assert any(b"Ray runtime started" in line for line in nodes[-1].stdout)
        yield address
    finally:
        for node in nodes:
            os.killpg(node.pid, signal.SIGKILL)
            node.wait()
        shutil.rmtree(folder, ignore_errors=True)


def test_two_ray_nodes_give_the_local_result(tmp_path, job, full_python, ray_address, bucket):
    for name in ("train", "encode"):
        finished = run_ok([full_python, *script(name, job, tmp_path, "--ray_address", ray_address)], env=CLUSTER)
        assert len(shares(finished.stderr)) == 2
    assert snapshot(tmp_path) == job[1]
    words = script("encode", job, f"{bucket.url}/out", "--tokenizer_name", tmp_path, "--ray_address", ray_address)
    assert len(shares(run_ok([full_python, *words], env=CLUSTER | os.environ).stderr)) == 2
    assert bucket.snapshot("out/tokens") == snapshot(tmp_path / "tokens")


def descendants(pid):
    with contextlib.suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, listing.read_text().split()):
                yield child
                yield from descendants(child)


def kill_a_busy_worker(process):
    while process.poll() is None:
        for pid in descendants(process.pid):
            with contextlib.suppress(OSError):
                if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"ray::tokenmill_item"):
                    os.kill(pid, signal.SIGKILL)
                    return True
        time.sleep(0.01)
    return False


def test_a_local_ray_makes_up_for_a_killed_worker(tmp_path, job, full_python):
    for name in ("train", "encode"):
        command = [full_python, *script(name, job, tmp_path, "--executor", "ray", "--num_workers", "2")]
        with subprocess.Popen(command, env=LOOPBACK) as process:
            assert kill_a_busy_worker(process)
        assert process.returncode == 0
    assert snapshot(tmp_path) == job[1]


@pytest.fixture
def processes(monkeypatch):
    """As on a machine with many cores and much text. Gives the workers that answered."""
    monkeypatch.setattr(local, "MAX_THREADS", 1)
    monkeypatch.setattr(local, "MIN_BYTES_FOR_PROCESSES", 0)
    workers, result = set(), remote.Driver.receive
    monkeypatch.setattr(remote.Driver, "receive", lambda *args: workers.add(args[1].worker) or result(*args))
    return workers


@pytest.mark.slow
def test_processes_give_the_result_of_threads(tmp_path, job, processes):
    options = json.loads(job[0].read_text())
    shared = {"sources": options["sources"], "val_fraction": 0.1, "num_workers": 2}
    train(tmp_path, **shared, vocab_size=600, max_train_bytes=1_200_000)
    encode(tmp_path, **shared, shuffle=True, shard_tokens=200_000)
    assert snapshot(tmp_path) == job[1]
    assert len(processes) > 2
    assert validate(tmp_path, **shared).passed
    assert not any(Path("/proc", worker.split()[1]).exists() for worker in processes)


@pytest.mark.slow
def test_a_process_s_errors_and_log_reach_the_driver(tmp_path, trained, processes, caplog):
    (tmp_path / "a.csv").write_text("A title\n\nid,text\n1,fine\n2,not,fine\n")
    caplog.set_level("INFO")
    with pytest.raises(TokenmillError, match=r"a\.csv, line 5: 3 cell"):
        encode(tmp_path / "out", train_file=tmp_path / "a.csv", tokenizer_name=trained, num_workers=2)
    assert ("skipped 1 line(s) above the header" in caplog.text, len(processes)) == (True, 1)


def test_a_worker_with_another_release_is_refused_before_it_opens_the_task(tmp_path):
    packed = remote.Driver(Folder(tmp_path)).pack(None)._replace(version="0.0.1", pickled=b"")
    assert "Install the same one" in str(remote.run_packed(packed, b"", "worker").error)


MANY_CORES = """
import sys
from tokenmill.executors import local
local.MAX_THREADS = local.MIN_BYTES_FOR_PROCESSES = 1
from tokenmill.cli.process import main
main()
"""


@pytest.mark.slow
def test_worker_processes_end_quietly_and_never_outlive_their_parent(tmp_path, trained, job):
    words = ["encode", job[0], "--tokenizer_name", trained, "--num_workers", 2, "--output_dir"]
    command = [str(word) for word in (sys.executable, "-c", MANY_CORES, *words)]
    assert "leaked" not in run_ok([*command, tmp_path / "a"], cwd=ROOT).stderr
    with subprocess.Popen([*command, tmp_path / "b"], cwd=ROOT, stderr=subprocess.PIPE) as process:
        while not any((tmp_path / "b").rglob("*.data")):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
        process.communicate(timeout=60)  # the pipe closes only once every worker has gone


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
    for rank in start_ranks(full_python, ["-c", program, corpus, trained, tmp_path], [ROOT, ROOT]):
        said = rank.communicate(timeout=300)[1]
        assert rank.returncode == 0, said
    assert snapshot(tmp_path / "one") == snapshot(tmp_path / "each") == snapshot(tmp_path / "shared")


def test_a_call_stops_its_gloo_threads_and_leaves_the_caller_s_group_working(full_python):
    """One that is still at work as Python exits aborts the process."""
    program = """
import contextlib, pathlib, time, torch.distributed as dist
from tokenmill.executors.launching import Workers, run_job
def gloo_threads():
    time.sleep(1)  # a thread names itself once it runs
    return [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")].count("pt_gloo_runloop\\n")
dist.init_process_group("gloo")
before = gloo_threads()
assert run_job(Workers("accelerate", 1), lambda executor: gloo_threads()) > before
with contextlib.suppress(Exception):
    run_job(Workers("accelerate", 1), lambda executor: 1 / 0)
assert gloo_threads() == before
dist.barrier()
dist.destroy_process_group()
"""
    for rank in start_ranks(full_python, ["-c", program], [ROOT, ROOT]):
        said = rank.communicate(timeout=300)[1]
        assert rank.returncode == 0, said


@pytest.mark.slow
def test_mpi_ranks_with_no_address_get_a_message(tmp_path, corpus, full_python):
    words = command_line("train", train_file=corpus, output_dir=tmp_path)[1:]
    finished = run([full_python, *words], env=LOOPBACK | {"PMI_SIZE": "2", "PMI_RANK": "0"})
    assert (finished.returncode, "Traceback" in finished.stderr) == (2, False)
    assert "set MASTER_ADDR" in finished.stderr
