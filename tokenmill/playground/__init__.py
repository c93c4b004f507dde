"""The playground that app.py starts. It needs the `demo` extra."""
