"""From a user's data to batches of documents.

    plan_corpus:  Source -> files (discovery) -> their formats (detection) -> pieces -> chunks
    read_chunk:    chunk -> each piece's records (readers/) -> Batch

A record is what a reader finds: a document, or a bad record. A piece is a part of an input that can be read
alone, and a chunk is the run of pieces that one worker takes at a time.
"""
