"""Sources -> work units -> batches of documents."""
