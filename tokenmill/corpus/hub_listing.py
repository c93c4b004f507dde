"""Have `datasets` resolve a `dataset_name` to its files and settings. Only this module asks the Hub's API.

A Hub dataset is listed at one commit. The listing is kept, so that the same arguments work offline.
"""

import contextlib
import dataclasses
import importlib.util
import logging
import os
import posixpath
import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import msgspec
from huggingface_hub import HfApi, get_session
from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

from ..errors import TokenmillError
from ..storage.clients import PINNED, TIMEOUT_SECONDS
from ..storage.fingerprints import fingerprint
from ..storage.locations import shown
from ..storage.network import TRANSIENT_STATUSES, causes, is_transient, kinds_of, map_for, with_retries
from ..storage.store import Store, unique_name
from .detection import refuse_pointer
from .file_inputs import origin_names
from .input_file import Stamp, stamp_file
from .source import DatasetSplit

logger = logging.getLogger(__name__)
OUT_OF_REACH = "The Hub is out of reach, so %s is read as %s was when it was downloaded."
_HUB_ID = re.compile(r"(?:hf://datasets/)?((?!buckets/)\w[\w.-]*(?:/\w[\w.-]*)?)")
# A card's features would have every shard cast to them, in columns that nobody wants too.
_NOT_OPTIONS = {"name", "version", "data_dir", "data_files", "description", "features", "columns"}
_settings_lock = threading.RLock()  # the settings are the process's


class DataFile(msgspec.Struct, frozen=True):
    """This is one file of a dataset."""

    path: str  # local, or a URL: on the Hub, at a commit
    name: str  # within the dataset
    size: int
    stamp: Stamp | None = None  # of a file that no commit pins

    @property
    def is_remote(self) -> bool:
        return self.stamp is None or self.stamp.is_remote

    @property
    def on_hub(self) -> dict[str, Any] | None:
        """These are the arguments that name the file to `hf_hub_download`, if it is on the Hub."""
        pinned = PINNED.fullmatch(self.path)
        if not pinned or not pinned["repository"].startswith("datasets/"):
            return None
        repository = pinned["repository"].removeprefix("datasets/")
        return {"repo_id": repository, "filename": pinned["path"], "revision": pinned["commit"], "repo_type": "dataset"}


class DatasetListing(msgspec.Struct, frozen=True):
    """This is what `datasets` has resolved a name to."""

    loader: str  # the library's name for it, such as parquet
    options: dict[str, Any]  # for the loader, from the dataset's card
    files: dict[str, list[DataFile]]  # of each split that is drawn on
    identity: Any  # of all that the files' stamps do not cover

    @property
    def all_files(self) -> list[DataFile]:
        return [file for files in self.files.values() for file in files]

    @property
    def stamps(self) -> list[Stamp]:
        return [file.stamp for file in self.all_files if file.stamp]


def hub_id_of(spec: DatasetSplit) -> str | None:
    """Return the Hub repository that a dataset's name means, or None for a loader or a local folder."""
    named = _HUB_ID.fullmatch(spec.name)
    is_loader = spec.name.isidentifier() and importlib.util.find_spec(f"datasets.packaged_modules.{spec.name}")
    return named[1] if named and not is_loader and not os.path.isdir(spec.name) else None


def split_names(split: str) -> list[str]:
    """Return the splits that an expression draws on: train[:10%]+test -> train, test."""
    return [re.sub(r"\[.*", "", part).strip() for part in split.split("+")]


def require_split(split: str, known: list[str], spec: DatasetSplit, flag: str) -> None:
    if split not in known:
        found = ", ".join(map(str, known))
        raise TokenmillError(f'{spec.name} has no split "{split}" (found: {found}). Pass another --{flag}.')


def list_dataset(spec: DatasetSplit, flag: str) -> DatasetListing | None:
    """List the files of the split that `flag` named. Return None if the Hub is out of reach, and no listing is kept."""
    repository = hub_id_of(spec)
    if repository is None:
        return _list(spec, spec.revision, flag)
    revision = spec.revision or "main"
    try:
        info = with_retries(
            lambda: HfApi().dataset_info(repository, revision=revision, expand=["sha"], timeout=TIMEOUT_SECONDS)
        )
    except Exception as error:  # the client lets its HTTP library's own errors through
        if not is_unreachable(error):
            raise
        return _kept_listing(spec, revision)
    listing = _list(spec, info.sha, flag)
    for each in {revision, info.sha or revision}:
        with contextlib.suppress(OSError), cache_of(spec).writing(_kept_name(spec, each), unique_name()) as file:
            file.write(msgspec.json.encode(listing))
    return listing


def _kept_name(spec: DatasetSplit, revision: str) -> str:
    parts = split_names(spec.split)
    key = [hub_id_of(spec), revision, spec.config_name, spec.data_files, spec.data_files_split, parts]
    return f"listings/{fingerprint(key)[:32]}.json"


def _kept_listing(spec: DatasetSplit, revision: str) -> DatasetListing | None:
    try:
        listing = msgspec.json.decode(cache_of(spec).read_bytes(_kept_name(spec, revision)), type=DatasetListing)
    except (OSError, msgspec.DecodeError):
        return None
    logger.info(OUT_OF_REACH, spec.name, revision)
    return msgspec.structs.replace(listing, identity=[spec.split, *listing.identity[1:]])


def _list(spec: DatasetSplit, revision: str | None, flag: str) -> DatasetListing:
    builder = with_retries(lambda: _builder_of(spec, revision))
    if builder.name == "pandas":
        raise TokenmillError(
            f"--dataset_name {spec.name} would load pickles, which can run code. Convert them to Parquet."
        )
    parts = split_names(spec.split)
    for part in parts:
        require_split(part, list(builder.config.data_files), spec, flag)
    paths = {part: builder.config.data_files[part] for part in parts}
    described = _describe([str(path) for listed in paths.values() for path in listed])
    files = {part: [described[str(path)] for path in listed] for part, listed in paths.items()}
    remote: list[Any] = [[list(listed), listed.origin_metadata] for listed in paths.values() if "://" in listed[0]]
    if any(file.stamp and file.is_remote for file in described.values()):  # whose URL may hold a signature
        remote = [shown(file.path) for file in described.values()]
    identity = msgspec.to_builtins([spec.split, builder.name, builder.config.name, remote])
    return DatasetListing(builder.name, _options_of(builder.config), files, identity)


def _builder_of(spec: DatasetSplit, revision: str | None) -> Any:
    """Load the builder with an empty cache, where the library finds no other revision to fall back on."""
    data_files = {split_names(spec.data_files_split)[0]: list(spec.data_files)} if spec.data_files else None
    with tempfile.TemporaryDirectory() as empty, _no_failure_unseen():
        name = os.path.expanduser(spec.name)
        return datasets.load_dataset_builder(
            name, spec.config_name, revision=revision, data_files=data_files, cache_dir=empty
        )


@contextlib.contextmanager
def _no_failure_unseen() -> Iterator[None]:
    """The library takes some failed requests for "no such file", and would list too few. This raises the failure."""
    last_replies: dict[tuple[str, str], Any] = {}

    def note(reply: Any) -> None:
        if reply.status_code in TRANSIENT_STATUSES:
            reply.read()
        last_replies[reply.request.method, str(reply.url)] = reply

    hooks = get_session().event_hooks["response"]
    hooks.append(note)
    try:
        yield
    finally:
        hooks.remove(note)
        for reply in last_replies.values():
            if reply.status_code in TRANSIENT_STATUSES:
                hf_raise_for_status(reply)


def _options_of(config: Any) -> dict[str, Any]:
    fields = (field for field in dataclasses.fields(config) if field.name not in _NOT_OPTIONS)
    return {field.name: value for field in fields if (value := getattr(config, field.name)) != field.default}


def _describe(paths: list[str]) -> dict[str, DataFile]:
    """Describe each file, by its path."""
    if all(map(PINNED.fullmatch, paths)) and len({path.partition("@")[0] for path in paths}) == 1:
        return _describe_in_repository(paths)
    names = origin_names(paths)
    each = map_for(paths)
    return dict(zip(paths, each(lambda pair: _describe_one(*pair), zip(paths, names, strict=True)), strict=True))


def _describe_in_repository(urls: list[str]) -> dict[str, DataFile]:
    folder = posixpath.commonpath([posixpath.dirname(url.removeprefix("hf://")) for url in urls])
    listed = Store(f"hf://{folder}").tree()
    files = {}
    for url in urls:
        name = url.partition("@")[2].partition("/")[2]
        files[url] = DataFile(url, name, listed[url.removeprefix(f"hf://{folder}/")].size)
    return files


def _describe_one(path: str, name: str) -> DataFile:
    if "://" not in path:
        stamp, head = stamp_file(path)
        refuse_pointer(path, head)
        return DataFile(path, name, stamp.size, stamp=stamp)
    if "::" in path:  # a file within another, which only the library can open
        return DataFile(path, name, 0)
    url = str(Store(path).pinned().location)
    stamp, _ = stamp_file(url)
    return DataFile(url, name, stamp.size, stamp=stamp)


def cache_of(spec: DatasetSplit) -> Store:
    """Return our cache. It lies within the library's, so that whatever moves or shares that one takes it along."""
    return Store(Path(spec.cache_dir or datasets.config.HF_DATASETS_CACHE).expanduser()) / "tokenmill"


@contextlib.contextmanager
def library_settings(*, show_progress: bool = False, **config: object) -> Iterator[None]:
    """Keep `datasets` from counting downloads, as it would even for a local file, and from calling its viewer."""
    with _settings_lock, contextlib.ExitStack() as stack:
        for name, value in ({"HF_UPDATE_DOWNLOAD_COUNTS": False, "USE_PARQUET_EXPORT": False} | config).items():
            stack.callback(setattr, datasets.config, name, getattr(datasets.config, name))
            setattr(datasets.config, name, value)
        if not show_progress and not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        yield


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
