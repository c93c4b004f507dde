import sys

import pytest
from helpers import ROOT, run_ok


@pytest.mark.slow
def test_the_suites_that_need_no_peer_run_on_any_corpus(corpus):
    suites = ["--only", "ways", "counting_once", "--no_peers", "--repeats", 1]
    said = run_ok([sys.executable, "-m", "benchmarks", corpus, *suites], cwd=ROOT).stdout
    assert "| `output_format parquet` |" in said
    assert "Documents read for a third mixture: 0." in said
