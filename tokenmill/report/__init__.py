"""This package says what a tokenizer is like, beyond being right: figures, advice, and their page."""
