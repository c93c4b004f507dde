"""Read and write files on a disk or behind a URL, so that no failure, at any moment, loses or half-replaces output."""
