"""From a user's data to batches of documents.

    plan_corpus:  Source -> files (discovery) -> their formats (detection) -> pieces -> units
    read_unit:    unit -> each piece's records (readers/) -> Batch

A record is what a reader finds: a document, or a bad record. A piece is a part of an input that can be read
alone, and a unit is the run of pieces that one worker takes at a time.
"""
