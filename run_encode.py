#!/usr/bin/env python3
"""Encode a corpus into token files.

python run_encode.py args/demo.json [--flag value ...]
"""

from tokenmill.cli.process import run_script

if __name__ == "__main__":
    run_script("encode")
