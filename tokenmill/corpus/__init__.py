"""Turn a user's data into batches of documents.

plan_corpus:  Source -> files (discovery) -> their kinds, roles and layout -> chunks
Chunk.read:   chunk -> a reader (readers/) -> BatchBuilder -> Batch
"""
