"""One reader for each kind of input. Each yields `Record`s in the file's order."""
