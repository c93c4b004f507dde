"""The hot loops, compiled by numba. Arrays in and out; no I/O and no arguments."""
