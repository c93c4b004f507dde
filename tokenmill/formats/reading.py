"""Open token files of any format, with no corpus or tokenizer at hand."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from ..errors import TokenmillError
from ..storage.clients import Info
from ..storage.downloads import cached_file
from ..storage.locations import cache_home, is_web, local_path, locate
from ..storage.manifests import FORMAT_VERSION, SPLITS, ListedSplit, TokenManifest
from ..storage.network import BadReplyError, StoreError
from ..storage.publishing import read_committed
from ..storage.store import Store, is_inside
from ..tokenizer.files import TOKENIZER_FILE
from . import FORMATS, shard_of
from .shard import DamagedFileError, Shard, bounds_of, chunks_of
from .split import Origins, TokenSplit

META_FILE = TokenManifest.file_name


@dataclass(frozen=True)
class Tokens:
    train: TokenSplit
    val: TokenSplit
    meta: dict[str, Any]  # meta.json


@dataclass(frozen=True, repr=False, kw_only=True)
class CachedStore(Store):
    """This store holds a manifest's remote files, and fetches each into a cache when it is first read.

    A copy is named for its SHA-256 and must have it, so a file is the manifest's own or an error.
    """

    checksums: dict[str, str] = field(compare=False)
    cache: Path
    places: tuple[Store, ...]  # where the files may be, since publishing moves them

    def missing(self) -> list[str]:
        """Return the manifest's files that are not there, as far as a listing tells."""
        return [] if is_web(str(self)) else sorted(set(self.checksums).difference(*map(Store.files, self.places)))

    def file_info(self, name: str = "") -> Info | None:
        return self._fetch(name).file_info() if name in self.checksums else None

    def version(self, name: str) -> object:
        return self.checksums.get(name)

    def open(self, name: str, *, whole: bool = False) -> IO[bytes]:
        return self._fetch(name).open("")

    def map(self, name: str, dtype: Any, start: int = 0) -> np.ndarray:
        return self._fetch(name).map("", dtype, start)

    def read_bytes(self, name: str, start: int = 0, size: int = -1) -> bytes:
        return self._fetch(name).read_bytes("", start, size)

    def _fetch(self, name: str) -> Store:
        checksum = self.checksums[name]
        if len(checksum) != 64 or not checksum.isalnum():
            raise TokenmillError(f"The manifest in {self} has no SHA-256 for {name}. Run the encoding again.")
        try:
            return Store(cached_file(self.cache / checksum, functools.partial(self._download, name), checksum))
        except BadReplyError:
            raise TokenmillError(
                f"{self / name} is missing or damaged, or has changed since the folder was opened. "
                "Open the folder anew, or run the encoding again."
            ) from None
        except OSError as error:
            raise TokenmillError(
                f"{self / name} cannot be kept in {self.cache} ({error.strerror}). Free some space, or pass cache_dir."
            ) from None

    def _download(self, name: str, file: IO[bytes]) -> None:
        for place in self.places:
            before = place.version(name)
            file.seek(0)
            file.truncate()
            try:
                return place.download(name, file)
            except FileNotFoundError:
                continue
            except StoreError:
                if place.version(name) == before:
                    raise
        raise BadReplyError("the file is gone")


@dataclass(frozen=True)
class TokenFolder:
    """A token folder holds what meta.json says, which has not yet been compared with the files."""

    folder: Store
    manifest: TokenManifest
    meta: dict[str, Any]  # as it stands in the file

    def __fspath__(self) -> str:
        return str(self.folder)

    def shards(self, *splits: str) -> list[Shard]:
        """Return the shards of these splits, or of both."""
        listed = (entry for split in splits or SPLITS for entry in self.manifest.splits[split].files)
        return [shard_of(self.manifest, self.folder, entry) for entry in listed]

    def document_lengths(self) -> Iterator[np.ndarray]:
        """Yield the lengths of both splits' documents, in tokens, many at a time."""
        for shard in self.shards():
            ends = shard.open_ends()
            yield from (np.diff(bounds_of(ends, chunk)) for chunk in chunks_of(shard.num_documents))

    def split(self, name: str) -> TokenSplit:
        return TokenSplit(self.manifest, self.shards(name), Origins(self.folder, self.manifest, name))

    def check_layout(self) -> None:
        """Check sizes and headers. Remote files need only exist now, and are checked when they are fetched."""
        if not isinstance(self.folder, CachedStore):
            for shard in self.shards():
                shard.check_layout()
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
    return TokenFolder(folder, manifest, meta)


def load_tokens(
    folder: str | os.PathLike[str],
    *,
    min_train_tokens: int = 0,
    min_val_tokens: int = 0,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Tokens:
    """Open the token files in `folder`, or in its `tokens` subfolder unless `folder` holds another tokenizer.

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
    """Open a folder of token files. The splits that are made within the block all belong to one meta.json."""
    if isinstance(location, TokenFolder):  # which is open already
        yield location
        return
    given = _locate_folder(location)
    folder = _find_token_folder(given)
    if folder.is_remote:
        cache = local_path(cache_dir, "cache_dir").absolute() if cache_dir else cache_home() / "tokens"
        stored = read_committed(folder, META_FILE, read_token_folder)
        places = tuple(dict.fromkeys((stored.folder, folder)))
        cached = CachedStore(folder.location, checksums=stored.manifest.checksums(), cache=cache, places=places)
        stored = replace(stored, folder=cached)
    else:
        version = folder.version(META_FILE)
        stored = read_token_folder(folder)
    if folder != given:
        _require_same_tokenizer(given, stored)
    yield stored
    if not folder.is_remote and folder.version(META_FILE) != version:
        raise TokenmillError(f"{folder} was encoded again while it was being opened. Open it once more.")


def _require_same_tokenizer(output_dir: Store, stored: TokenFolder) -> None:
    """Whoever opens an output_dir as tokens will decode them with the tokenizer that lies there."""
    encoded_with = stored.manifest.tokenizer_sha256
    if encoded_with and output_dir.is_file(TOKENIZER_FILE) and output_dir.sha256(TOKENIZER_FILE) != encoded_with:
        raise TokenmillError(
            f"The token files in {stored.folder} were encoded with another tokenizer than the one in {output_dir}. "
            f"Encode again with --overwrite_output_dir, or open {stored.folder} and use the tokenizer there."
        )


def _locate_folder(given: object) -> Store:
    if not isinstance(given, str | os.PathLike):
        raise TokenmillError(
            f"Give the path of one folder, not {type(given).__name__}. TokenDataset can blend several by weight."
        )
    location = locate(given, "The token folder")
    folder = Store(location if isinstance(location, str) else location.absolute())
    with contextlib.suppress(FileNotFoundError):  # which is said once meta.json is looked for
        folder = folder.pinned()
    return folder


def _find_token_folder(folder: Store) -> Store:
    if folder.is_file(META_FILE):
        return folder
    if folder.is_file(f"tokens/{META_FILE}") or (not folder.is_remote and folder.is_folder("tokens")):
        return folder / "tokens"
    if folder.is_file(""):
        raise TokenmillError(f"{folder} is a file. Pass the folder that holds it and {META_FILE}.")
    return folder
