"""This package encodes a corpus into token files."""
