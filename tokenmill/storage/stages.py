"""What each stage leaves in its folder."""

import re

from .output import Manifest, Stage

REPORT_FILES = ("report.json", "report.html")
COUNTS_FOLDER, SWEEP_FOLDER = "word_counts", "sweep"
COUNTS_FILE = re.compile(r"counts-[0-9a-f]{12}-[0-9a-f]{20}\.parquet")


def _token_checksums(meta: Manifest) -> dict[str, str]:
    shards = [file for split in meta["splits"].values() for file in split["files"]]
    files = [*shards, *(companion for shard in shards for companion in shard["companions"]), *meta["tokenizer_files"]]
    return {file["path"]: file["sha256"] for file in files}


TRAINING = Stage("train", "training.json", format_version=1, checksums=lambda manifest: dict(manifest["files"]))
ENCODING = Stage("encode", "meta.json", format_version=1, checksums=_token_checksums)
