"""Find a tokenizer's files and read them: from a folder, a lone file or the Hub. No remote code is run."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import TokenmillError
from .names import CONFIG_FILE, SETTINGS_FILES, TEMPLATE_FILE, TEMPLATE_FOLDER, TOKENIZER_FILE

Json = dict[str, Any]
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class BrokenTokenizerError(TokenmillError):
    """The tokenizer was found, but cannot be loaded."""


@dataclass(frozen=True, repr=False)
class TokenizerFiles:
    """All that defines a tokenizer, in memory, so that it outlives its folder and can travel to other machines."""

    name: str  # what AutoTokenizer takes to load it: an absolute path, or a Hub id
    folder: Path | None  # None for a lone file
    contents: dict[str, bytes]  # by file name: tokenizer.json, the settings and the chat templates

    @property
    def templates(self) -> dict[str, bytes]:
        return {name: content for name, content in self.contents.items() if name.endswith(".jinja")}

    @property
    def digest(self) -> str:
        """Changes whenever any of the files does."""
        sums = {name: hashlib.sha256(content).hexdigest() for name, content in self.contents.items()}
        return hashlib.sha256(json.dumps(sums, sort_keys=True).encode()).hexdigest()

    def read_settings(self, name: str) -> Json:
        """One of the JSON files beside the tokenizer; empty if there is none."""
        content = self.contents.get(name)
        if content is None and name not in SETTINGS_FILES and self.folder and (self.folder / name).is_file():
            content = _read(self.folder / name)
        if content is None:
            return {}
        try:
            settings = json.loads(content)
        except ValueError:
            settings = None
        if not isinstance(settings, dict):
            raise BrokenTokenizerError(
                f"{Path(self.folder or '', name)} is not a JSON object. Train or fetch the tokenizer again."
            )
        return settings


def find_files(name: str | os.PathLike[str], cache_dir: str | None = None, flag: str = "name") -> TokenizerFiles:
    """`name` is a folder, a file or, if it is a str, a Hub id. Messages call it `flag`."""
    if not isinstance(name, str | os.PathLike) or not name:
        raise TokenmillError(f"{flag} must be a folder, a {TOKENIZER_FILE} or a Hub id, not {name!r:.60}.")
    path = Path(name).expanduser().absolute()
    if os.path.isfile(path):
        if path.name != TOKENIZER_FILE:
            return TokenizerFiles(str(path), None, {TOKENIZER_FILE: _read(path)})
        path = path.parent
    if isinstance(name, str) and not os.path.exists(path) and _HUB_ID.fullmatch(name) and not name.endswith(".json"):
        from .hub import download

        path = download(name, cache_dir, flag)
    else:
        name = str(path)
    templates = [f"{TEMPLATE_FOLDER}/{each.name}" for each in sorted(path.glob(f"{TEMPLATE_FOLDER}/*.jinja"))]
    wanted = [TOKENIZER_FILE, *SETTINGS_FILES, TEMPLATE_FILE, *templates]
    contents = {each: _read(path / each) for each in wanted if os.path.lexists(path / each)}
    if TOKENIZER_FILE not in contents:
        if (path / "training.json").exists() or not contents.keys() & {CONFIG_FILE, "config.json"}:
            raise TokenmillError(
                f"There is no {TOKENIZER_FILE} in {path}. Train a tokenizer into that folder first, "
                f"or pass {flag} with a folder, a tokenizer.json or a Hub id."
            )
        contents[TOKENIZER_FILE] = _convert(name, cache_dir)
    return TokenizerFiles(name, path, contents)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise TokenmillError(f"{path} cannot be read: {error.strerror}. Mend that, or fetch it again.") from None


def _convert(name: str, cache_dir: str | None) -> bytes:
    """Have transformers build tokenizer.json from older files, such as vocab.txt."""
    from transformers import AutoTokenizer

    try:
        converted = AutoTokenizer.from_pretrained(name, cache_dir=cache_dir, trust_remote_code=False)
        backend = converted.backend_tokenizer
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise BrokenTokenizerError(
            f"{name} has no {TOKENIZER_FILE}, and transformers cannot build one ({cause}). "
            "Pass a tokenizer that has that file."
        ) from None
    if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        raise BrokenTokenizerError(f"{name} has no {TOKENIZER_FILE} and no vocabulary. Check the name.")
    return str(backend.to_str()).encode()
