"""Hold a tokenizer's files in memory."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..errors import TokenmillError
from ..storage.locations import Location, is_url

Json = dict[str, Any]
Engine = Literal["auto", "native", "tokenizers"]


class BrokenTokenizerError(TokenmillError):
    """The tokenizer was found, but cannot be loaded."""


@dataclass(frozen=True, repr=False)
class TokenizerFiles:
    """This holds all that defines a tokenizer, so that it outlives its folder and can travel to other machines."""

    name: str  # an absolute path, a Hub id or a URL
    folder: Path | None  # None for a lone file; for a URL, a local copy
    contents: dict[str, bytes]  # by file name: tokenizer.json, the settings and the chat templates

    @property
    def loadable_name(self) -> str:
        """Return what AutoTokenizer takes, if there is a folder."""
        return str(self.folder) if is_url(self.name) else self.name

    @property
    def templates(self) -> dict[str, bytes]:
        return {name: content for name, content in self.contents.items() if name.endswith(".jinja")}

    @property
    def digest(self) -> str:
        """Return a hash that changes whenever any of the files does."""
        sums = {name: hashlib.sha256(content).hexdigest() for name, content in self.contents.items()}
        return hashlib.sha256(json.dumps(sums, sort_keys=True).encode()).hexdigest()

    def lie_in(self, location: Location) -> bool:
        if isinstance(location, str):
            return self.name == location.rstrip("/")
        return self.folder is not None and self.folder.resolve() == location.resolve()

    def read_settings(self, name: str) -> Json:
        """Return one of the JSON files beside the tokenizer; empty if there is none."""
        content = self.contents.get(name)
        if content is None and name not in SETTINGS_FILES and self.folder and (self.folder / name).is_file():
            content = read_file(self.folder / name)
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


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise TokenmillError(f"{path} cannot be read: {error.strerror}. Mend that, or fetch it again.") from None


def is_byte_level(config: Json) -> bool:
    """Return whether the model sees nothing but the symbols that stand for bytes."""
    kinds = [step["type"] for step in flatten(config["pre_tokenizer"]) if step["type"] in ("ByteLevel", "Metaspace")]
    return kinds[-1:] == ["ByteLevel"]


def flatten(stage: Json | None) -> list[Json]:
    """Return a normalizer or a pre-tokenizer as a flat list of steps."""
    if stage is None:
        return []
    for key in ("normalizers", "pretokenizers"):
        if stage.keys() == {"type", key}:
            return [step for member in stage[key] for step in flatten(member)]
    return [stage]


# These are the names of a Hugging Face tokenizer's files.


TOKENIZER_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
SETTINGS_FILES = (CONFIG_FILE, "special_tokens_map.json", "added_tokens.json", "config.json")
SENTENCEPIECE_FILE = "tokenizer.model"
TEMPLATE_FILE = "chat_template.jinja"
TEMPLATE_FOLDER = "additional_chat_templates"
# What training writes.
TOKENIZER_FILES = (TOKENIZER_FILE, "vocab.json", "merges.txt", CONFIG_FILE)
# What it adds where it adapts another tokenizer.
NEW_TOKENS_FILE = "new_tokens.json"
OLD_IDS_FILE = "old_ids.json"
BASE_FILE = f"base/{TOKENIZER_FILE}"
# What a tokenizer.json can be built from, beside vocab.json and merges.txt.
OLDER_FILES = (SENTENCEPIECE_FILE, "spiece.model", "sentencepiece.bpe.model", "vocab.txt")
