"""A dataset that the library holds as Arrow files. The driver reads them, and sends other processes their rows."""

import logging
import os
from pathlib import Path

import datasets
from datasets.data_files import DataFilesDict, DataFilesList
from huggingface_hub import constants, hf_hub_download

from ...errors import TokenmillError
from ...storage.retries import BadReplyError, with_retries
from ...storage.spec import fingerprint
from ...storage.threads import thread_map
from ..arrow_dataset import in_ranges
from ..plannable import Plannable
from ..spec import DatasetSplit, Reading
from .files import DataFile, checked_stamp, parquet_layout
from .library import careful_options, library_settings, title_of
from .listing import Listing, hub_id_of, require_split

logger = logging.getLogger(__name__)
DOWNLOADS_AT_ONCE = 8


def load_saved(folder: str, spec: DatasetSplit, reading: Reading, flag: str) -> Plannable:
    given = {"dataset_config_name": spec.config_name, "dataset_revision": spec.revision, "data_files": spec.data_files}
    for name, value in given.items():
        if value:
            raise TokenmillError(f"--{name} does not apply to {folder}, which save_to_disk wrote. Leave it out.")
    saved = datasets.load_from_disk(folder)
    splits = saved if isinstance(saved, dict) else {"train": saved, str(saved.split or "train"): saved}
    require_split(spec.split, list(splits), spec, flag)
    dataset = splits[spec.split]
    stamps = [checked_stamp(file["filename"]) for file in dataset.cache_files]
    return in_ranges(dataset, reading, title_of(spec), stamps, spec.split)


def prepare(spec: DatasetSplit, reading: Reading, listing: Listing) -> Plannable:
    """This downloads the splits whole."""
    options = listing.options | careful_options(listing.loader, reading)
    stamps = [stamp.for_key() for stamp in listing.stamps]
    options["description"] = fingerprint([stamps, listing.identity[1:]])  # its cache goes by times alone
    if listing.loader == "parquet" and "on_bad_files" not in options:
        options["columns"] = parquet_layout(spec, listing.all_files[0], reading).columns
    files = DataFilesDict()
    for part, listed in listing.files.items():
        paths = list(thread_map(_download, listed, DOWNLOADS_AT_ONCE))
        files[part] = DataFilesList(paths, [()] * len(paths))
    dataset = datasets.load_dataset(
        listing.loader, data_files=files, split=spec.split, cache_dir=spec.cache_dir, **options
    )
    return in_ranges(dataset, reading, title_of(spec), listing.stamps, listing.identity)


def _download(file: DataFile) -> str:
    """Where the library finds the file. One from the Hub is then on this machine, with its listed size."""
    if (on_hub := file.on_hub) is None:
        return file.path

    def fetch_whole() -> str:
        path = hf_hub_download(**on_hub)
        if (size := os.path.getsize(path)) != file.size:
            Path(path).resolve().unlink()
            raise BadReplyError(f"{file.name} came with {size:,} bytes, and is listed with {file.size:,}")
        return path

    try:
        return with_retries(fetch_whole)
    except BadReplyError as error:
        raise TokenmillError(f"{on_hub['repo_id']}: {error}. Run the same command again.") from None


def load_cached(spec: DatasetSplit, reading: Reading) -> Plannable | None:
    """The copy that a call to `load_dataset` has left, if it is of the wanted revision. The library takes any."""
    revision = spec.revision or "main"
    repository = f"datasets/{hub_id_of(spec)}".replace("/", "--")
    reference = Path(constants.HF_HUB_CACHE, repository, "refs", revision)
    commit = reference.read_text().strip() if reference.is_file() else revision
    options = {"name": spec.config_name, "cache_dir": spec.cache_dir}
    with library_settings(HF_HUB_OFFLINE=True):
        try:
            builder = datasets.load_dataset_builder(spec.name, **options)
        except (ConnectionError, ValueError):
            return None
        if spec.data_files or builder.hash != commit:
            return None
        dataset = datasets.load_dataset(spec.name, split=spec.split, **options)
    logger.warning("The Hub is out of reach, so %s is read as %s was when it was downloaded.", spec.name, revision)
    return in_ranges(dataset, reading, title_of(spec), [], [spec.split, builder.cache_dir])
