import os

import pytest

from tokenmill.cores import usable_cores, usable_memory


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "50000", "cpu/job/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_affinity_and_container_quotas(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path, tmp_path / "membership") == expected


@pytest.mark.parametrize(
    ("membership", "name"), [("0::/job", "job/memory.max"), ("4:memory:/", "memory/memory.limit_in_bytes")]
)
def test_a_container_s_memory_limit(tmp_path, membership, name):
    (tmp_path / "membership").write_text(membership)
    assert usable_memory(tmp_path, tmp_path / "membership") > 10**8
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_text("5000000\n")
    assert usable_memory(tmp_path, tmp_path / "membership") == 5_000_000
