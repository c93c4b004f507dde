"""The package's size limits and waits, which tests lower so that small inputs take the paths of large ones.

No other test file knows where one is kept.
"""

LIMITS = {
    "always_allowed_bytes": "corpus.archives.ALWAYS_ALLOWED_BYTES",
    "archive_held_bytes": "corpus.archives.HELD_BYTES",
    "max_passes": "corpus.archives.MAX_PASSES",
    "batch_bytes": "corpus.builder.BATCH_BYTES",
    "max_document_bytes": "corpus.builder.MAX_DOCUMENT_BYTES",
    "compressed_read_bytes": "corpus.compression._INPUT_BYTES",
    "min_chunk_bytes": "corpus.plan.MIN_CHUNK_BYTES",
    "running_bytes": "corpus.readers.text.RUNNING_BYTES",
    "min_sampled_bytes": "encoding.budgets.MIN_SAMPLED_BYTES",
    "probe_tokens": "encoding.budgets.PROBE_TOKENS",
    "numbers_per_file": "encoding.duplicates.NUMBERS_PER_FILE",
    "row_group_documents": "encoding.origin_writer.ROW_GROUP_DOCUMENTS",
    "min_window_rows": "encoding.packing.MIN_WINDOW_ROWS",
    "window_tokens": "encoding.packing.WINDOW_TOKENS",
    "shuffle_batch_tokens": "encoding.shuffle.BATCH_TOKENS",
    "shuffle_bucket_bits": "encoding.shuffle.BUCKET_BITS",
    "shuffle_memory_bytes": "encoding.shuffle.MEMORY_BYTES",
    "max_held_bytes": "encoding.stream.MAX_HELD_BYTES",
    "max_threads": "executors.processes.MAX_THREADS",
    "min_bytes_for_processes": "executors.processes.MIN_BYTES_FOR_PROCESSES",
    "min_python_bytes_for_processes": "executors.processes.MIN_PYTHON_BYTES_FOR_PROCESSES",
    "chunk_items": "formats.shard.CHUNK_ITEMS",
    "row_group_tokens": "formats.parquet_writing.ROW_GROUP_TOKENS",
    "log_every_seconds": "progress.LOG_EVERY_SECONDS",
    "bucket_records": "storage.work.BUCKET_RECORDS",
    "held_records": "storage.work.HELD_RECORDS",
    "span_bytes": "storage.downloads.SPAN_BYTES",
    "min_span_bytes": "storage.downloads.MIN_SPAN_BYTES",
    "ahead_bytes": "storage.downloads.AHEAD_BYTES",
    "fetched_held_bytes": "storage.downloads.HELD_BYTES",
    "lease_seconds": "storage.job.LEASE_SECONDS",
    "renewal_seconds": "storage.job.RENEWAL_SECONDS",
    "first_wait_seconds": "storage.network.FIRST_WAIT_SECONDS",
    "encode_batch_bytes": "tokenizer.batches.BATCH_BYTES",
    "job_slot_bits": "tokenizer.model.JOB_SLOT_BITS",
    "batch_slot_bits": "tokenizer.model.BATCH_SLOT_BITS",
    "single_call_slot_bits": "tokenizer.model.SINGLE_CALL_SLOT_BITS",
    "random_texts": "tokenizer.samples.RANDOM_TEXTS",
    "stretch_bytes": "tokenizer.steps.STRETCH_BYTES",
    "text_bytes_per_group": "training.counting.TEXT_BYTES_PER_GROUP",
    "max_pair_count": "training.by_library.MAX_PAIR_COUNT",
    "usable_memory": "training.merging.usable_memory",  # a function
    "runs_per_sample": "training.sampling.RUNS_PER_SAMPLE",
    "max_cache_bytes": "training.counting.MAX_CACHE_BYTES",
    "range_documents": "validation.token_files.RANGE_DOCUMENTS",
}


def set_limits(monkeypatch, **values):
    for name, value in values.items():
        monkeypatch.setattr(f"tokenmill.{LIMITS[name]}", value)


def watch_chunks(monkeypatch):
    """Return a list that gets each chunk of files as it is read, since no output shows that text went unread."""
    from tokenmill.corpus.chunks import FileChunk

    chunks, read = [], FileChunk.read
    monkeypatch.setattr(FileChunk, "read", lambda chunk: chunks.append(chunk) or read(chunk))
    return chunks
