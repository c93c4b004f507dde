"""This package has the `Tokenizer`, the steps that it is made of, and its files."""
