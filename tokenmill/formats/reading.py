"""Open token files of any format, with no corpus or tokenizer at hand."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from ..errors import TokenmillError
from ..storage.locations import cache_home, local_path, locate
from ..storage.manifests import FORMAT_VERSION, SPLITS, ListedSplit, TokenManifest
from ..storage.remote import store
from ..storage.remote.cache import CachedStore
from ..storage.remote.commit import read_committed
from ..storage.remote.folder import RemoteStore
from ..storage.store import Store, is_inside
from . import FORMATS
from .bin import BinFormat, DamagedFileError, Shard, chunks_of
from .origins import Origins
from .split import TokenSplit

META_FILE = TokenManifest.file_name


@dataclass(frozen=True)
class Tokens:
    train: TokenSplit
    val: TokenSplit
    meta: dict[str, Any]  # meta.json


@dataclass(frozen=True)
class TokenFolder:
    """What meta.json says, not yet compared with the files."""

    folder: Store
    manifest: TokenManifest
    kind: BinFormat
    dtype: np.dtype[Any]
    meta: dict[str, Any]  # as it stands in the file

    def shards(self, split: str) -> list[Shard]:
        listed = self.manifest.splits[split].files
        has_mask = self.manifest.has_mask
        return [
            Shard(self.folder, file.path, self.dtype, file.num_tokens, file.num_documents, has_mask, file.num_rows)
            for file in listed
        ]

    @property
    def all_shards(self) -> list[Shard]:
        return [shard for split in SPLITS for shard in self.shards(split)]

    def document_lengths(self) -> Iterator[np.ndarray]:
        """Of both splits, in tokens, many at a time."""
        for shard in self.all_shards:
            ends = self.kind.open_ends(shard)
            start = 0
            for chunk in chunks_of(shard.num_documents):
                lengths = np.diff(ends[chunk], prepend=start)
                start += int(lengths.sum())
                yield lengths

    def split(self, name: str) -> TokenSplit:
        origins = Origins(self.folder, self.manifest, name)
        packing = self.manifest.packing
        return TokenSplit(
            self.kind,
            self.dtype,
            self.shards(name),
            origins,
            has_mask=self.manifest.has_mask,
            pack_length=packing.length if packing else None,
        )

    def check_layout(self) -> None:
        """Of files that are fetched when they are needed, this sees only that they exist. The rest comes then."""
        if not isinstance(self.folder, CachedStore):
            for shard in self.all_shards:
                self.kind.check_layout(shard)
        elif missing := self.folder.missing():
            raise DamagedFileError(self.folder, missing[0], "is missing")
        for name in SPLITS:
            listed = self.manifest.splits[name]
            if listed != ListedSplit.of(listed.files):
                problem = f"has a {name} num_tokens or num_documents that its files do not add up to"
                raise DamagedFileError(self.folder, META_FILE, problem)


def read_token_folder(folder: Store) -> TokenFolder:
    if not folder.is_file(META_FILE):
        raise TokenmillError(
            f"There is no {folder / META_FILE}, so there are no complete token files. "
            "Run the encoding, or check the path."
        )
    meta = folder.read_json(META_FILE) or {}
    version = meta.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise TokenmillError(
            f"{folder / META_FILE} has format_version {version}, from a newer tokenmill. Upgrade to read it."
        )
    try:
        manifest = msgspec.convert(meta, TokenManifest)
    except msgspec.ValidationError as error:
        raise DamagedFileError(folder, META_FILE, f"is damaged, or was not written by tokenmill ({error})") from None
    kind = FORMATS.get(manifest.format)
    is_sound = all(is_inside(file.path) and file.num_tokens >= 0 < file.num_documents for file in manifest.shards)
    is_sound &= all(bool(file.num_rows) == bool(manifest.packing) for file in manifest.shards)
    if kind is None or manifest.dtype not in kind.capacity or manifest.splits.keys() != set(SPLITS) or not is_sound:
        raise DamagedFileError(folder, META_FILE, "is damaged, or was not written by tokenmill")
    return TokenFolder(folder, manifest, kind, kind.choose_dtype(manifest.dtype, 0), meta)


def load_tokens(
    folder: str | os.PathLike[str],
    *,
    min_train_tokens: int = 0,
    min_val_tokens: int = 0,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Tokens:
    """Open the token files in `folder`, or in its `tokens` subfolder.

    Raises `TokenmillError` if a file is missing or has the wrong size, or if a split has too few tokens.
    Checksums are left to `validate`, since they take a full read.

        tokens = load_tokens("output/demo")
        batch = tokens.train[1000:2024]

    From a URL, each shard is fetched into `cache_dir` when it is first read, and its checksum is checked.
    """
    with open_token_folder(folder, cache_dir) as stored:
        tokens = Tokens(stored.split("train"), stored.split("val"), stored.meta)
        stored.check_layout()
    for name, split, least in (("train", tokens.train, min_train_tokens), ("val", tokens.val, min_val_tokens)):
        if len(split) < least:
            problem = f"The {name} split in {stored.folder} has {len(split):,} tokens, and {least:,} are needed."
            raise TokenmillError(f"{problem} Encode more text.")
    return tokens


@contextlib.contextmanager
def open_token_folder(location: object, cache_dir: str | os.PathLike[str] | None = None) -> Iterator[TokenFolder]:
    """The splits that are made within the block all belong to this meta.json."""
    folder = _find_token_folder(location)
    if isinstance(folder, RemoteStore):
        cache = local_path(cache_dir, "cache_dir").absolute() if cache_dir else cache_home() / "tokens"
        stored = read_committed(folder, META_FILE, read_token_folder)
        yield replace(stored, folder=CachedStore.of(folder, stored.folder, stored.manifest.checksums(), cache))
        return
    version = folder.version(META_FILE)
    yield read_token_folder(folder)
    if folder.version(META_FILE) != version:
        raise TokenmillError(f"{folder} was encoded again while it was being opened. Open it once more.")


def _find_token_folder(given: object) -> Store:
    if not isinstance(given, str | os.PathLike):
        raise TokenmillError(
            f"Give the path of one folder, not {type(given).__name__}. TokenDataset can blend several by weight."
        )
    location = locate(given, "The token folder")
    if isinstance(location, str):
        with contextlib.suppress(FileNotFoundError):  # which is said once meta.json is looked for
            location = store.pin(location)
    folder = Store(location if isinstance(location, str) else location.absolute())
    if folder.is_file(META_FILE):
        return folder
    if folder.is_file(f"tokens/{META_FILE}") or (not folder.is_remote and folder.is_folder("tokens")):
        return folder / "tokens"
    if folder.is_file(""):
        raise TokenmillError(f"{folder} is a file. Pass the folder that holds it and {META_FILE}.")
    return folder
