"""Hold a Hugging Face tokenizer's files in memory, and know their conventions: names, roles, steps and spellings."""

import codecs
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from ..errors import TokenmillError
from ..storage.locations import Location, is_url

Json = dict[str, Any]
Engine = Literal["auto", "native", "tokenizers"]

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

MAX_VOCAB_SIZE = 1 << 24
ALL_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# For each role, the special tokens that take it when nothing else says, the first choice first.
USUAL_NAMES = {
    "eos_token": ("<|endoftext|>", "<|eos|>", "</s>", "<eos>"),
    "bos_token": ("<|startoftext|>", "<|bos|>", "<s>", "<bos>"),
    "pad_token": ("<pad>", "<|pad|>"),
    "unk_token": ("<unk>", "<|unk|>"),
    "mask_token": ("<mask>", "<|mask|>"),
}
# What a saved config may hold of the machine that it came from, or of code that it would have run.
_LOCAL_SETTINGS = ("name_or_path", "auto_map", "is_local", "local_files_only", "backend")

_KEPT = [*range(ord("!"), ord("~") + 1), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_MOVED = [byte for byte in range(256) if byte not in _KEPT]
# The printable symbol for each byte of a byte-level vocabulary, by code point, which is the order of their ids.
BYTE_OF = {chr(byte): byte for byte in _KEPT} | {chr(0x100 + i): byte for i, byte in enumerate(_MOVED)}
SYMBOLS = sorted(BYTE_OF, key=BYTE_OF.__getitem__)  # indexed by byte
NEVER_IN_UTF8 = frozenset([0xC0, 0xC1, *range(0xF5, 0x100)])
FALLBACK_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]  # how a SentencePiece vocabulary writes each byte
SPACE_MARK = "\u2581"  # and each space


class BrokenTokenizerError(TokenmillError):
    """The tokenizer was found, but cannot be loaded."""


class NotNativeError(Exception):
    """The message says which part of a tokenizer the kernels do not cover."""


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
    def tokenizer_json(self) -> bytes:
        """Return that file with no byte order mark, which the JSON parsers would refuse."""
        return self.contents[TOKENIZER_FILE].removeprefix(codecs.BOM_UTF8)

    @property
    def templates(self) -> dict[str, bytes]:
        return {name: content for name, content in self.contents.items() if name.endswith(".jinja")}

    @property
    def digest(self) -> str:
        """Return a hash that changes whenever any of the files does."""
        sums = {name: hashlib.sha256(content).hexdigest() for name, content in self.contents.items()}
        return hashlib.sha256(json.dumps(sums, sort_keys=True).encode()).hexdigest()

    def lie_in(self, location: Location) -> bool:
        """Return whether writing a tokenizer into that folder would replace these files."""
        if isinstance(location, str):
            return self.name == location.rstrip("/")
        return self.folder is not None and self.folder.resolve() == location.resolve()

    def read_steps(self) -> Json:
        """Return tokenizer.json as it is stored, but for its model, which is None. This takes milliseconds."""
        stored = msgspec.json.decode(self.tokenizer_json, type=dict[str, msgspec.Raw])
        return {key: None if key == "model" else msgspec.json.decode(value) for key, value in stored.items()}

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


def named_roles(files: TokenizerFiles) -> dict[str, str]:
    """Return the roles that the settings spell out: {"eos_token": "</s>", ...}."""
    settings = files.read_settings("special_tokens_map.json") | files.read_settings(CONFIG_FILE)
    named = {role: settings[role] for role in ALL_ROLES if settings.get(role)}
    return {role: str(token.get("content") if isinstance(token, dict) else token) for role, token in named.items()}


def find_roles(files: TokenizerFiles, special_ids: Mapping[str, int]) -> dict[str, str]:
    """Return the roles that the settings spell out, or else those that the special tokens' usual names suggest."""
    named = named_roles(files)
    roles = {role: named[role] for role in USUAL_NAMES if role in named}
    if roles and "tokenizer_class" in files.read_settings(CONFIG_FILE):
        return roles
    # GPT-2 and RoBERTa leave their roles to their transformers class; the model's config has the ids.
    model = files.read_settings("config.json")
    for role, names in USUAL_NAMES.items():
        candidates = [token for token, token_id in special_ids.items() if token_id == model.get(f"{role}_id")]
        candidates += [name for name in names if name in special_ids]
        if candidates:
            roles.setdefault(role, candidates[0])
    if len(special_ids) == 1:
        roles.setdefault("eos_token", next(iter(special_ids)))
    return roles


def portable_settings(files: TokenizerFiles) -> Json:
    """Return what a copy of the tokenizer keeps of its tokenizer_config.json, such as the chat template."""
    stored = files.read_settings(CONFIG_FILE)
    kept = {key: value for key, value in stored.items() if key not in _LOCAL_SETTINGS and not key.endswith("_file")}
    if not isinstance(kept.get("extra_special_tokens"), dict):
        kept.pop("extra_special_tokens", None)  # as a list, it is transformers 5's name for the additional ones
    return kept


def transformers_config(config: Json, roles: Mapping[str, str], max_length: int | None = None) -> Json:
    """Return a tokenizer_config.json under which transformers 4 and 5 both use tokenizer.json as it stands.

    The GPT-2 classes rebuild the pre-tokenizer, and transformers 4 lacks the class name that 5 would save.
    """
    special = [token["content"] for token in config["added_tokens"] if token["special"]]
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "add_prefix_space": any(step.get("add_prefix_space") for step in flatten(config["pre_tokenizer"])),
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **roles,
        "additional_special_tokens": [token for token in special if token not in roles.values()],
        **({"model_max_length": max_length} if max_length else {}),
    }


def is_byte_level(config: Json) -> bool:
    """Return whether the model sees nothing but the symbols that stand for bytes."""
    kinds = [step["type"] for step in flatten(config["pre_tokenizer"]) if step["type"] in ("ByteLevel", "Metaspace")]
    return kinds[-1:] == ["ByteLevel"]


def isolating_split(regex: str) -> Json:
    """Return the pre-tokenizer step that makes a piece of each match, and of each gap between them."""
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


def flatten(stage: Json | None) -> list[Json]:
    """Return a normalizer or a pre-tokenizer as a flat list of steps."""
    if stage is None:
        return []
    for key in ("normalizers", "pretokenizers"):
        if stage.keys() == {"type", key}:
            return [step for member in stage[key] for step in flatten(member)]
    return [stage]


def to_bytes(token: str) -> bytes | None:
    """Return the bytes that a token spells ("Ġcat" -> b" cat"), or None if it has a character that is no byte."""
    try:
        return bytes(map(BYTE_OF.__getitem__, token))
    except KeyError:
        return None


def sentencepiece_bytes(token: str) -> bytes:
    """Return the bytes that a SentencePiece token stands for: "▁cat" -> b" cat", and "<0x0A>" -> a newline."""
    is_byte = re.fullmatch("<0x[0-9a-fA-F]{2}>", token)
    return bytes.fromhex(token[3:5]) if is_byte else token.replace(SPACE_MARK, " ").encode()


def missing_bytes(config: Json) -> list[int]:
    """Return the bytes that text can hold, but that the vocabulary has no token for."""
    model = config["model"]
    vocab = dict(model["vocab"]) if model["type"] == "Unigram" else model["vocab"]
    possible = [byte for byte in range(256) if byte not in NEVER_IN_UTF8]
    if is_byte_level(config):
        return [byte for byte in possible if SYMBOLS[byte] not in vocab]
    if model.get("byte_fallback"):
        possible = [byte for byte in possible if FALLBACK_TOKENS[byte] not in vocab]
    return [byte for byte in possible if byte >= 0x80 or chr(byte) not in vocab]
