#!/usr/bin/env python3
"""Train a byte-level BPE tokenizer.

python run_train_tokenizer.py args/demo.json [--flag value ...]
"""

from tokenmill.cli.process import run_script

if __name__ == "__main__":
    run_script("train")
