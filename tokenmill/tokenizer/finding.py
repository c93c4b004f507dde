"""Find a tokenizer's files and read them: from a folder, a lone file, a URL or the Hub. No remote code is run."""

import hashlib
import logging
import operator
import os
import re
from dataclasses import replace
from pathlib import Path

from ..errors import TokenmillError
from ..storage.cache import cached_file
from ..storage.fingerprints import fingerprint
from ..storage.locations import cache_home, is_web, locate, parent, shown
from ..storage.manifests import TrainingManifest
from ..storage.publishing import read_committed
from ..storage.store import Store, is_inside
from ..storage.threads import thread_map
from . import converting
from .files import (
    BASE_FILE,
    CONFIG_FILE,
    OLDER_FILES,
    SENTENCEPIECE_FILE,
    SETTINGS_FILES,
    TEMPLATE_FILE,
    TEMPLATE_FOLDER,
    TOKENIZER_FILE,
    TOKENIZER_FILES,
    TokenizerFiles,
    read_file,
)

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_SUFFIXES = (".json", ".model")


def find_files(name: str | os.PathLike[str], cache_dir: str | None = None, flag: str = "name") -> TokenizerFiles:
    """Read a tokenizer from a path, a URL or, if `name` is a str, a Hub id. Messages call the name `flag`."""
    if not isinstance(name, str | os.PathLike) or not name:
        raise TokenmillError(f"{flag} must be a folder, a {TOKENIZER_FILE} or a Hub id, not {name!r:.60}.")
    location = locate(name, flag)
    if isinstance(location, str):
        copy = copy_to_cache(location, flag)
        files = find_files(copy, cache_dir, flag)
        url = parent(location) if files.folder and copy.is_file() else location
        return replace(files, name=shown(url).rstrip("/"))
    path = location.absolute()
    if os.path.isfile(path):
        return _read_folder(str(path.parent), path.parent, cache_dir, flag) if _stands_for_folder(path) else _lone(path)
    may_be_hub_id = isinstance(name, str) and _HUB_ID.fullmatch(name) and not name.endswith(_FILE_SUFFIXES)
    if may_be_hub_id and not os.path.exists(path):
        return _read_folder(str(name), download(str(name), cache_dir, flag), cache_dir, flag)
    return _read_folder(str(path), path, cache_dir, flag)


def _stands_for_folder(path: Path) -> bool:
    """Return whether the folder's tokenizer is the one that this file holds."""
    if path.name in (SENTENCEPIECE_FILE, "vocab.json", "merges.txt"):
        return not path.with_name(TOKENIZER_FILE).exists()
    return path.name == TOKENIZER_FILE


def _lone(path: Path) -> TokenizerFiles:
    content = read_file(path)
    if converting.is_sentencepiece(content):
        return TokenizerFiles(str(path), None, converting.from_sentencepiece(str(path), content))
    converting.refuse_tiktoken_ranks(str(path), content)
    return TokenizerFiles(str(path), None, converting.from_version_2(str(path), content))


def _read_folder(name: str, folder: Path, cache_dir: str | None, flag: str) -> TokenizerFiles:
    templates = [f"{TEMPLATE_FOLDER}/{each.name}" for each in sorted(folder.glob(f"{TEMPLATE_FOLDER}/*.jinja"))]
    wanted = [TOKENIZER_FILE, *SETTINGS_FILES, TEMPLATE_FILE, *templates]
    contents = {each: read_file(folder / each) for each in wanted if os.path.lexists(folder / each)}
    if TOKENIZER_FILE not in contents:
        contents = _convert(TokenizerFiles(name, folder, contents), folder, cache_dir, flag) | contents
    rewritten = converting.from_version_2(name, contents.pop(TOKENIZER_FILE))
    contents = rewritten | contents
    contents[TOKENIZER_FILE] = converting.with_settings_tokens(TokenizerFiles(name, folder, contents))
    return TokenizerFiles(name, folder, contents)


def _convert(files: TokenizerFiles, folder: Path, cache_dir: str | None, flag: str) -> dict[str, bytes]:
    if (folder / SENTENCEPIECE_FILE).is_file():
        converting.refuse_tiktoken_ranks(str(folder / SENTENCEPIECE_FILE), read_file(folder / SENTENCEPIECE_FILE))
    if not (folder / "training.json").exists():  # one of ours that has lost the file is damaged, not older
        if "tokenizer_class" in files.read_settings(CONFIG_FILE) or "model_type" in files.read_settings("config.json"):
            return {TOKENIZER_FILE: converting.from_class(files.name, cache_dir)}
        if (folder / SENTENCEPIECE_FILE).is_file():
            return converting.from_sentencepiece(files.name, read_file(folder / SENTENCEPIECE_FILE))
        if (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
            add_prefix_space = files.read_settings(CONFIG_FILE).get("add_prefix_space") is True
            return {TOKENIZER_FILE: converting.from_vocab_and_merges(folder, add_prefix_space=add_prefix_space)}
    raise TokenmillError(
        f"There is no {TOKENIZER_FILE} in {folder}. Train a tokenizer into that folder first, "
        f"or pass {flag} with a folder, a tokenizer.json, a SentencePiece model or a Hub id."
    )


logger = logging.getLogger(__name__)


def download(repository: str, cache_dir: str | None, flag: str) -> Path:
    """Fetch a tokenizer's files, and return their folder in the Hub's cache. Only a 404 means that one is absent."""
    from huggingface_hub import constants, errors

    try:
        names = [TOKENIZER_FILE, *SETTINGS_FILES, TEMPLATE_FILE, "vocab.json", "merges.txt"]
        paths = {name: _fetch(repository, name, cache_dir) for name in names}
        if paths[TOKENIZER_FILE] is None:
            paths |= {name: _fetch(repository, name, cache_dir) for name in OLDER_FILES}
        folders = [path.parent for path in paths.values() if path]
        if paths[TEMPLATE_FILE] and not constants.HF_HUB_OFFLINE:
            for name in _other_templates(repository):
                _fetch(repository, name, cache_dir)
    except Exception as error:  # the client lets its HTTP library's own errors through
        cause = "is gated" if isinstance(error, errors.GatedRepoError) else "could not be fetched from the Hub"
        raise TokenmillError(
            f"{flag} {repository} is no local path, and {cause} ({type(error).__name__}). "
            "Check the name and the network; for a private or gated model, run `hf auth login`; "
            "to go by the cache alone, set HF_HUB_OFFLINE=1."
        ) from None
    if not folders:
        raise TokenmillError(
            f"{flag} {repository} is no local path, and the Hub has no such tokenizer. Check the name."
        )
    return folders[0]


def _other_templates(repository: str) -> list[str]:
    """List the named chat templates. A machine that cannot reach the Hub goes on with those in its cache."""
    from huggingface_hub import list_repo_tree

    try:
        return [entry.path for entry in list_repo_tree(repository, TEMPLATE_FOLDER) if entry.path.endswith(".jinja")]
    except Exception as error:
        if not _is_not_found(error):
            logger.warning("The Hub did not list %s of %s, so only cached ones are used.", TEMPLATE_FOLDER, repository)
        return []


def _is_not_found(error: BaseException | None) -> bool:
    return getattr(getattr(error, "response", None), "status_code", None) == 404


def _fetch(repository: str, name: str, cache_dir: str | None) -> Path | None:
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(repository, name, cache_dir=cache_dir))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:  # the fetch failed, and the cache lacks the file
        if _is_not_found(error.__cause__):
            return None  # a mirror's, which lacks the header that the client looks for
        if try_to_load_from_cache(repository, name, cache_dir) is not None:
            return None  # no path, or the download would have used it: the cache knows that the Hub has none
        # Offline, the user vouches for a cache that other tools filled. The file that names the EOS must be known.
        if constants.HF_HUB_OFFLINE and name != CONFIG_FILE:
            return None
        raise


# Copy a tokenizer from behind a URL into the user's cache, where it is read like any local one.


_USUAL_FILES = {*TOKENIZER_FILES, *SETTINGS_FILES, *OLDER_FILES, TEMPLATE_FILE}
_MANIFEST = TrainingManifest.file_name


def copy_to_cache(url: str, flag: str) -> Path:
    """Return the copy of the folder or of the file. One of a tokenizer's usual files comes with its neighbours."""
    try:
        given = Store(url).pinned()
        info = given.info()
        is_file = info is not None and not info.is_folder
        name = given.name if is_file else ""
        contents = {name: given.read_bytes("")} if is_file else {}
        is_signed = shown(url) != url  # for that one file
        if not is_file or (name in _USUAL_FILES and not is_signed):
            contents |= read_committed(given.parent if is_file else given, _MANIFEST, _read_files)
    except FileNotFoundError:
        contents = {}
    if not contents:
        raise TokenmillError(
            f"There is no tokenizer at {shown(url)}. Train one into that folder first, or pass {flag} with another."
        )
    digests = {each: hashlib.sha256(content).hexdigest() for each, content in sorted(contents.items())}
    copy = cache_home() / "tokenizers" / fingerprint(digests)[:32]
    try:
        for each, content in contents.items():
            cached_file(copy / each, operator.methodcaller("write", content), digests[each])
    except OSError as error:
        raise TokenmillError(
            f"{shown(url)} cannot be copied to {copy} ({error.strerror}). Set XDG_CACHE_HOME."
        ) from None
    return copy / name


def _read_files(folder: Store) -> dict[str, bytes]:
    def read(name: str) -> bytes | None:
        try:
            return folder.read_bytes(name)
        except FileNotFoundError:
            return None

    folder = folder.snapshot()
    manifest = TrainingManifest.read(folder)
    names = {*_USUAL_FILES, BASE_FILE, _MANIFEST}
    names.update(manifest.checksums() if manifest else ())
    if not is_web(str(folder)):
        names.update(name for name in folder.files() if name.startswith(f"{TEMPLATE_FOLDER}/") and is_inside(name))
    found = zip(names, thread_map(read, names), strict=True)
    return {name: content for name, content in found if content is not None}
