import os
import sys
from pathlib import Path

import pytest
from helpers import ROOT, run

HERE = Path(__file__)
PROBE = """
import numpy as np
from tokenmill.kernels.utf8 import _invalid_rows
_invalid_rows(np.zeros(4, np.uint8), np.array([0, 8]), np.zeros(1, bool))
"""


@pytest.mark.slow
def test_no_kernel_reads_past_its_buffer():
    """Compiled for the plainest processor too, so that the vector code is seen to need no particular instructions."""
    checked = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CPU_NAME": "generic"}
    assert "IndexError" in run([sys.executable, "-c", PROBE], env=checked, cwd=ROOT).stderr
    tests = [HERE.parent, ROOT / "tests/tokenizer/test_serving.py"]
    tests += [
        "--ignore",
        HERE,
        "--ignore",
        HERE.with_name("test_cache.py"),
        "-k",
        "not every_scalar and not tokenizers_1",
    ]
    finished = run([sys.executable, "-m", "pytest", "-q", *tests], env=checked, cwd=ROOT)
    assert finished.returncode == 0, finished.stdout[-4000:]
