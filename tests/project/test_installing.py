"""The installed package, away from the checkout."""

import os
import shutil
import sys
import zipfile

import pytest
from helpers import ROOT, run, run_ok, snapshot


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The project's files as a git repository of their own."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("tokenmill", "args"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "."],
    ):
        run_ok(["git", *words], cwd=folder)
    return folder


def install(what, target):
    run_ok([sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", target, what])
    return os.environ | {"PYTHONPATH": str(target), "PYTHONDONTWRITEBYTECODE": "1"}


@pytest.mark.slow
def test_the_wheel_runs_all_three_and_writes_nothing_into_its_install(tmp_path, source, corpus):
    run_ok([sys.executable, "-m", "build", "--outdir", tmp_path, source])
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"tokenmill"}
    site = tmp_path / "site"
    environment = install(wheel, site) | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}
    before, said = snapshot(site), []
    for command in ("train", "encode", "validate", "train"):
        words = [site / "bin/tokenmill", command, "--train_file", corpus, "--output_dir", f"out{len(said) // 3}"]
        said.append(run_ok(words, env=environment, cwd=tmp_path))
    assert snapshot(site) == before
    assert ["Compiling the kernels" in finished.stderr for finished in said] == [False, False, True, False]
    assert "checks passed" in said[2].stdout


@pytest.mark.slow
def test_a_git_url_installs(tmp_path, source):
    environment = install(f"git+{source.as_uri()}", tmp_path)
    script = "import sys, tokenmill; tokenmill.load_tokens; print(tokenmill.__file__, 'numba' in sys.modules)"
    assert (
        run_ok([sys.executable, "-c", script], env=environment, cwd="/").stdout
        == f"{tmp_path}/tokenmill/__init__.py False\n"
    )
    assert "validate" in run_ok([tmp_path / "bin/tokenmill", "--help"], env=environment).stdout
    assert run([tmp_path / "bin/tokenmill"], env=environment).returncode == 2
