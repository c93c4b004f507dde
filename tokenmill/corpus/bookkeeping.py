"""Recognise what `datasets`, Spark, Hive, Delta Lake, DVC, macOS and Windows leave beside data, and is not data."""

import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any
from urllib.parse import unquote

from ..errors import TokenmillError

Parts = tuple[str, ...]  # of a path
# Names are listed, where Spark would skip all that start with an underscore, because __init__.py is data.
_FOLDERS = {
    "__MACOSX",
    "$RECYCLE.BIN",
    "_temporary",
    "_spark_metadata",
    "_impala_insert_staging",
    "_delta_log",
    "_change_data",
    "_symlink_format_manifest",
}
_FILES = re.compile(
    r"_SUCCESS|_FAILURE|_metadata|_common_metadata|_orc_acid_version|_(?:started|committed)_(?:vacuum)?\d+"
    r"|_SUCCESS\.crc|.*_\$folder\$|dataset_(?:info|infos|dict)\.json|Icon\r|Thumbs\.db|[Dd]esktop\.ini"
)
_BESIDE_DATASET_INFO = re.compile(r"state\.json|cache-\w+\.arrow|tmp\w{8}|.*\.lock|LICENSE")
_DELTA_COMMIT = re.compile(r"\d{20}\.json")
_DELTA_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d+\.\d+)?\.parquet")


def find_bookkeeping(
    folder: str, files: Collection[str], folders: Collection[str], read: Callable[[str], bytes]
) -> set[str]:
    """Return the names to leave out of a folder that holds `files` and `folders`. `folder` is for messages."""
    found = _FOLDERS.intersection(folders)
    found.update(filter(_FILES.fullmatch, files))
    found.update(name for name in files if name.endswith(".dvc") and (name[:-4] in files or name[:-4] in folders))
    if "dataset_info.json" in files and any(name.endswith(".arrow") for name in files):
        found.update(filter(_BESIDE_DATASET_INFO.fullmatch, files))
        if "state.json" in files:
            found |= _unlisted_shards(folder, files, read("state.json"))
    return found


def _unlisted_shards(folder: str, files: Collection[str], state: bytes) -> set[str]:
    """`save_to_disk` lists its shards, and does not delete those of an earlier save."""
    try:
        listed = {entry["filename"] for entry in json.loads(state)["_data_files"]}
    except (ValueError, KeyError, TypeError, RecursionError):
        return set()
    if missing := listed.difference(files):
        raise TokenmillError(
            f"{folder} lacks {len(missing):,} shard(s) that its state.json lists, such as {min(missing)}. "
            "Copy or save the dataset again, or name the shards that you want."
        )
    return {name for name in files if name.endswith(".arrow")} - listed


def delta_files(folder: str, log: Collection[str], read: Callable[[str], bytes]) -> set[Parts]:
    """Return the files of a Delta table's current version, given the names in its log.

    The folder also keeps the files of earlier versions, and those of writes that never committed.
    """
    remedy = "Export it to Parquet, and pass that."
    live: dict[str, Any] = {}
    try:
        for action in _delta_actions(log, read):
            if action.get("remove"):
                live.pop(action["remove"]["path"], None)
            if action.get("add"):
                live[action["add"]["path"]] = action["add"]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise TokenmillError(f"{folder} is a Delta table whose log is damaged or incomplete. {remedy}") from None
    if any(entry.get("deletionVector") for entry in live.values()):
        raise TokenmillError(f"{folder} is a Delta table whose files still hold deleted rows. {remedy}")
    return {tuple(unquote(path).split("/")) for path in live}


def _delta_actions(log: Collection[str], read: Callable[[str], bytes]) -> Iterator[dict[str, Any]]:
    """Yield the actions of the latest checkpoint, and of each commit after it. A commit's removals come first."""
    checkpoints = {name: int(found[1]) for name in log if (found := _DELTA_CHECKPOINT.fullmatch(name))}
    version = max(checkpoints.values(), default=-1)
    for name in (name for name, own in checkpoints.items() if own == version):
        import pyarrow.parquet as pq  # slow to import

        yield from pq.ParquetFile(io.BytesIO(read(name))).read(["add"]).to_pylist()
    commits = [name for name in sorted(filter(_DELTA_COMMIT.fullmatch, log)) if int(name[:20]) > version]
    for expected, name in enumerate(commits, version + 1):
        if int(name[:20]) != expected:
            raise ValueError("a commit is missing")
        actions = [json.loads(line) for line in read(name).splitlines() if line.strip()]
        yield from sorted(actions, key=lambda action: "add" in action)
