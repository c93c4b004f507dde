#!/usr/bin/env python3
"""Compare tokenizers, and train one, in a browser.

python app.py [TOKENIZER ...] [--port N]
"""

from pathlib import Path

from tokenmill.playground.server import main

if __name__ == "__main__":
    main(Path(__file__).parent)
