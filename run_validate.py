#!/usr/bin/env python3
"""Check a tokenizer and its token files.

python run_validate.py args/demo.json [--flag value ...]
"""

from tokenmill.cli.process import run_script

if __name__ == "__main__":
    run_script("validate")
