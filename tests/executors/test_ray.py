"""Real Ray nodes, on loopback, against a run on threads."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from clusters import script, shares
from helpers import LOOPBACK, free_port, run_ok, snapshot

CLUSTER = LOOPBACK | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}


@pytest.fixture
def ray_address(full_python, bucket):
    address = f"127.0.0.2:{free_port()}"
    folder = tempfile.mkdtemp(prefix="ray")  # its sockets need a short path
    nodes = []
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
        finished = run_ok(
            [full_python, *script(name, job, tmp_path / "out", "--ray_address", ray_address)], env=CLUSTER
        )
        assert len(shares(finished.stderr)) == 2
    assert snapshot(tmp_path / "out") == job[1]
    words = script(
        "encode", job, f"{bucket.url}/out", "--tokenizer_name", tmp_path / "out", "--ray_address", ray_address
    )
    assert len(shares(run_ok([full_python, *words], env=CLUSTER | os.environ).stderr)) == 2
    assert bucket.snapshot("out/tokens") == snapshot(tmp_path / "out/tokens")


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
