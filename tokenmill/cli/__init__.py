"""This package is the command line: `tokenmill COMMAND`, and the three scripts."""
