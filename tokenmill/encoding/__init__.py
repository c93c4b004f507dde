"""Documents -> encoded parts -> token files."""
