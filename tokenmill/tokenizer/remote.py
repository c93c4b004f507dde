"""Copy a tokenizer from behind a URL into the user's cache, where it is read like any local one."""

import hashlib
import operator
from pathlib import Path

from ..errors import TokenmillError
from ..storage.cache import cached_file
from ..storage.locations import cache_home, is_web, shown
from ..storage.manifests import TrainingManifest
from ..storage.publishing import read_committed
from ..storage.spec import fingerprint
from ..storage.store import Store, is_inside
from ..storage.threads import thread_map
from .names import BASE_FILE, OLDER_FILES, SETTINGS_FILES, TEMPLATE_FILE, TEMPLATE_FOLDER, TOKENIZER_FILES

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
