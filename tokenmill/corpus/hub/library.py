"""How `datasets` is called: quietly, and with one message for each way in which it fails."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import datasets
import pyarrow.dataset

from ...errors import TokenmillError
from ...storage.locations import shown
from ...storage.retries import causes, is_transient, kinds_of
from ..extraction import Extractor
from ..filesystem import is_folder
from ..spec import DatasetSplit, Reading

_settings_lock = threading.RLock()  # the settings are the process's


@contextlib.contextmanager
def library_settings(*, show_progress: bool = False, **config: object) -> Iterator[None]:
    """No download count, which even a local file would send, and no call to the dataset viewer's host."""
    with _settings_lock, contextlib.ExitStack() as stack:
        for name, value in ({"HF_UPDATE_DOWNLOAD_COUNTS": False, "USE_PARQUET_EXPORT": False} | config).items():
            stack.callback(setattr, datasets.config, name, getattr(datasets.config, name))
            setattr(datasets.config, name, value)
        if not show_progress and not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        yield


def careful_options(loader: str, reading: Reading) -> dict[str, Any]:
    """For a loader whose defaults would change the text without a word."""
    if loader == "parquet":
        scan = pyarrow.dataset.ParquetFragmentScanOptions(
            page_checksum_verification=True, pre_buffer=False, use_buffered_stream=True, buffer_size=1 << 20
        )
        return {"fragment_scan_options": scan}
    if loader != "csv":
        return {}
    extractor = Extractor(reading)
    as_text = [*extractor.text_fields, *filter(None, [reading.id_column])]  # or NA would be no text, and 007 a number
    options: dict[str, Any] = {"converters": dict.fromkeys(as_text, str), "keep_default_na": False}
    if compared := extractor.flags.keys() - as_text:  # an empty cell must not make text of a column of numbers
        return options | {"na_values": {field: [""] for field in sorted(compared)}}
    return options | {"na_filter": False}


def title_of(spec: DatasetSplit) -> str:
    """For messages and origins, so a local dataset goes by its folder's own name."""
    path = os.path.expanduser(spec.name)
    name = os.path.basename(os.path.abspath(path)) if is_folder(path) else spec.name
    return f"{name} ({spec.split})"


@contextlib.contextmanager
def explained(spec: DatasetSplit) -> Iterator[None]:
    """The library raises many kinds of error, for the network, the Hub and the data. Each gets one message."""
    try:
        yield
    except TokenmillError:
        raise
    except Exception as error:
        ours = (cause for cause in causes(error) if isinstance(cause, TokenmillError))
        raise next(ours, TokenmillError(f"--dataset_name {spec.name}{_diagnose(error)}")) from None


def is_unreachable(error: BaseException) -> bool:
    return is_transient(error) or bool(kinds_of(error) & {"OfflineModeIsEnabled", "LocalEntryNotFoundError"})


def _diagnose(error: BaseException) -> str:
    kinds = kinds_of(error)
    telling = error.__cause__ if "DatasetGenerationError" in kinds and error.__cause__ else error
    said = shown(" ".join(str(telling).split()))[:400].rstrip(".")
    if "GatedRepoError" in kinds or "gated dataset" in said:
        return " is gated. Ask for access on its Hub page, then run `hf auth login`."
    if "RevisionNotFoundError" in kinds:
        return " has no such revision. Check --dataset_revision."
    if kinds & {"RepositoryNotFoundError", "DatasetNotFoundError"}:
        return (
            " was not found: it is no local folder, and no public Hub dataset. Check the name, or run `hf auth login`."
        )
    if is_unreachable(error):
        return " cannot be fetched, since the Hub is unreachable. Check the network, HF_ENDPOINT and HF_HUB_OFFLINE."
    return (
        f" could not be read: {said}. Check --dataset_config_name and --data_files. "
        "Local files can also go in --train_file, which names the line at fault."
    )
