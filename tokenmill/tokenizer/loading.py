"""Open any Hugging Face tokenizer: a folder, a tokenizer.json or a Hub id. No remote code is run."""

import hashlib
import json
import logging
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from ..arguments.vocabulary import USUAL_NAMES
from ..errors import TokenmillError
from ..kernels.ragged import Ragged, offsets_of
from .recognise import Json, steps_of

logger = logging.getLogger(__name__)
TOKENIZER_FILE, CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_FILES = (
    TOKENIZER_FILE,
    CONFIG_FILE,
    "special_tokens_map.json",
    "config.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)
_last_config: dict[str, Json] = {}  # a local task opens the tokenizer that its run has just parsed


class BrokenTokenizerError(TokenmillError):
    """The tokenizer was found, but cannot be loaded."""


@dataclass(frozen=True)
class LoadedTokenizer:
    name: str  # what AutoTokenizer takes to load it: an absolute path, or a Hub id
    folder: Path | None  # where its other files are, unless it is a lone JSON file
    serialized: bytes  # tokenizer.json, as stored

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.serialized).hexdigest()

    def reference(self, *, parse_special_tokens: bool = False) -> Tokenizer:
        """A new reference tokenizer, without the stored settings that would cut, pad, wrap or vary a document."""
        try:
            tokenizer = Tokenizer.from_buffer(self.serialized)
        except BaseException as error:  # a malformed model is a Rust panic, which is no Exception
            if isinstance(error, KeyboardInterrupt):
                raise
            raise BrokenTokenizerError(
                f"{self.name} is not a usable tokenizer ({error}). Train or fetch it again."
            ) from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.post_processor = None
        if getattr(tokenizer.model, "dropout", None) is not None:
            tokenizer.model.dropout = None
        tokenizer.encode_special_tokens = not parse_special_tokens
        return tokenizer

    @cached_property
    def config(self) -> Json:
        """The reference's own serialization of `reference()`, in which old spellings are brought up to date."""
        if (config := _last_config.get(self.sha256)) is None:
            config = dict(json.loads(self.reference().to_str()))
            _last_config.clear()
            _last_config[self.sha256] = config
        return config

    @cached_property
    def vocab(self) -> dict[str, int]:
        vocab = self.config["model"]["vocab"]
        if isinstance(vocab, list):  # Unigram
            vocab = {token: token_id for token_id, (token, _) in enumerate(vocab)}
        return dict(vocab) | {token["content"]: token["id"] for token in self.config["added_tokens"]}

    @property
    def vocab_size(self) -> int:
        return max(self.vocab.values(), default=-1) + 1

    @property
    def special_tokens(self) -> list[str]:
        return [token["content"] for token in self.config["added_tokens"] if token["special"]]

    @property
    def is_byte_level(self) -> bool:
        return any(step["type"] == "ByteLevel" for step in steps_of(self.config["pre_tokenizer"]))

    def read_settings(self, name: str) -> Json:
        """One of the JSON files beside the tokenizer; empty if there is none."""
        if self.folder is None or not (self.folder / name).is_file():
            return {}
        try:
            settings = json.loads((self.folder / name).read_bytes())
        except ValueError:
            settings = None
        if not isinstance(settings, dict):
            raise BrokenTokenizerError(
                f"{self.folder / name} is not a JSON object. Train or fetch the tokenizer again."
            )
        return settings

    @cached_property
    def roles(self) -> dict[str, str]:
        """{"eos_token": "</s>", ...}, from the config files, or else by the special tokens' usual names."""
        settings = self.read_settings("special_tokens_map.json") | self.read_settings(CONFIG_FILE)
        named = {role: settings[role] for role in USUAL_NAMES if settings.get(role)}
        roles = {role: str(token.get("content") if isinstance(token, dict) else token) for role, token in named.items()}
        if "tokenizer_class" in settings and roles:
            return roles
        # GPT-2 and RoBERTa leave their roles to their transformers class; the model's config has the ids.
        model, special = self.read_settings("config.json"), self.special_tokens
        for role, names in USUAL_NAMES.items():
            by_id = [token for token in special if self.vocab[token] == model.get(f"{role}_id")]
            if found := by_id + [name for name in names if name in special]:
                roles.setdefault(role, found[0])
        if len(special) == 1:
            roles.setdefault("eos_token", special[0])
        return roles


def encode_by_reference(reference: Tokenizer, documents: Ragged) -> Ragged:
    rows = [encoding.ids for encoding in reference.encode_batch_fast(documents.to_strings(), add_special_tokens=False)]
    offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
    return Ragged(np.fromiter(chain.from_iterable(rows), np.uint32, offsets[-1]), offsets)


def load_tokenizer(
    name: str | None, output_dir: Path, cache_dir: str | None = None, flag: str = "--tokenizer_name"
) -> LoadedTokenizer:
    """Open `name`, or with none the tokenizer in `output_dir`. Messages speak of it as `flag`."""
    path = Path(name).expanduser() if name else output_dir
    if path.is_file():
        beside = path.parent if path.name == TOKENIZER_FILE else None
        return LoadedTokenizer(str((beside or path).absolute()), beside, path.read_bytes())
    if name and not path.exists() and _HUB_ID.fullmatch(name) and not name.endswith(".json"):
        path = _download(name, cache_dir, flag)
    else:
        name = str(path.absolute())
    if (path / TOKENIZER_FILE).is_file():
        return LoadedTokenizer(name, path, (path / TOKENIZER_FILE).read_bytes())
    if (path / "training.json").exists() or not any((path / file).is_file() for file in (CONFIG_FILE, "config.json")):
        raise TokenmillError(
            f"There is no {TOKENIZER_FILE} in {path}. Train a tokenizer into that folder first, "
            f"or pass {flag} with a folder, a tokenizer.json or a Hub id."
        )
    return LoadedTokenizer(name, path, _convert(name, cache_dir))


def _download(repository: str, cache_dir: str | None, flag: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    folder = None
    for name in _HUB_FILES:
        try:
            folder = Path(hf_hub_download(repository, name, cache_dir=cache_dir)).parent
        except (errors.EntryNotFoundError, errors.HfHubHTTPError, ValueError) as error:
            is_absent = isinstance(error, errors.RemoteEntryNotFoundError)
            if folder is None and not is_absent:
                cause = "is gated" if isinstance(error, errors.GatedRepoError) else "could not be fetched from the Hub"
                raise TokenmillError(
                    f"{flag} {repository} is no local path, and {cause} ({type(error).__name__}). "
                    "Check the name and the network; for a private or gated model, run `hf auth login`."
                ) from None
    if folder is None:
        raise TokenmillError(f"The Hub repository {repository} holds no tokenizer. Check {flag}.")
    return folder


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
