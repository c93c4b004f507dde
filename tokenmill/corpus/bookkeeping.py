"""What `datasets`, Spark, Hive, Delta Lake, DVC, macOS and Windows leave beside data, and is not data."""

import json
import logging
import re
from collections.abc import Callable, Collection
from urllib.parse import unquote

from ..errors import TokenmillError

logger = logging.getLogger(__name__)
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


def find_bookkeeping(
    folder: str,
    *,
    files: Collection[str],
    folders: Collection[str],
    list_files: Callable[[str], Collection[str]],
    read: Callable[[str], bytes],
) -> set[str]:
    """The files and folders to leave out of a folder that holds `files` and `folders`.

    The result, and the arguments of `list_files` and `read`, are paths from that folder. `folder` is for messages.
    """
    found = _FOLDERS.intersection(folders)
    found.update(filter(_FILES.fullmatch, files))
    pulled = {f"{name}.dvc" for name in (*files, *folders)}
    found.update(pulled.intersection(files))
    if "dataset_info.json" in files and any(name.endswith(".arrow") for name in files):
        found.update(filter(_BESIDE_DATASET_INFO.fullmatch, files))
        if "state.json" in files:
            found |= _unlisted_shards(folder, files, read("state.json"))
    if "_delta_log" in folders:
        commits = sorted(filter(_DELTA_COMMIT.fullmatch, list_files("_delta_log")))
        found |= _removed_from_delta_table(folder, commits, read)
    return found


def _unlisted_shards(folder: str, files: Collection[str], state: bytes) -> set[str]:
    """`save_to_disk` lists its shards, and does not delete those of an earlier save."""
    try:
        listed = {entry["filename"] for entry in json.loads(state)["_data_files"]}
    except (ValueError, KeyError, TypeError, RecursionError):
        return set()
    if missing := listed.difference(files):
        logger.warning("%s lacks %d shard(s) of its state.json, such as %s.", folder, len(missing), min(missing))
    return {name for name in files if name.endswith(".arrow")} - listed


def _removed_from_delta_table(folder: str, commits: list[str], read: Callable[[str], bytes]) -> set[str]:
    """A Delta table keeps the files of its earlier versions until it is vacuumed."""
    if commits and int(commits[0].removesuffix(".json")):
        logger.warning("%s is a Delta table whose early log is gone. VACUUM it, or old rows may be read.", folder)
    removed: set[str] = set()
    partly_deleted: set[str] = set()
    for commit in commits:
        try:
            actions = [json.loads(line) for line in read(f"_delta_log/{commit}").splitlines() if line.strip()]
            gone = {unquote(action["remove"]["path"]) for action in actions if "remove" in action}
            added = {unquote(action["add"]["path"]): action["add"] for action in actions if "add" in action}
        except (ValueError, KeyError, TypeError, RecursionError):
            logger.warning("%s: _delta_log/%s cannot be understood, so old rows may be read.", folder, commit)
            continue
        removed |= gone
        removed -= added.keys()
        partly_deleted -= gone
        partly_deleted |= {path for path, entry in added.items() if entry.get("deletionVector")}
    if partly_deleted:
        raise TokenmillError(
            f"{folder} is a Delta table whose files still hold deleted rows. Export it to Parquet, and pass that."
        )
    return removed
