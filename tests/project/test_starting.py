"""What a command imports decides how soon it starts."""

import sys

from helpers import ROOT, run_ok


def test_help_imports_nothing_heavy():
    said = run_ok([sys.executable, "-X", "importtime", "-m", "tokenmill", "encode", "--help"], cwd=ROOT)
    imported = {line.rpartition("|")[2].strip() for line in said.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"numba", "numpy", "pyarrow", "tokenizers", "datasets", "transformers"}
