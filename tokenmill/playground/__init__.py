"""This package is the playground that app.py starts. It needs the `demo` extra."""
