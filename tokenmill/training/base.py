"""An existing tokenizer that training starts from, and the files of the tokenizer that is made from it."""

import codecs
import json
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar, NamedTuple

import msgspec
import tokenizers
from tokenizers.implementations.base_tokenizer import BaseTokenizer

from ..errors import TokenmillError
from ..storage.locations import Location, shown
from ..tokenizer.building import Merges, save_tokenizer
from ..tokenizer.files import Json
from ..tokenizer.names import CONFIG_FILE, TOKENIZER_FILE
from ..tokenizer.recognise import NotNativeError, require_byte_level_bpe
from ..tokenizer.renumbering import mentioned_ids, renumber
from ..tokenizer.settings import ALL_ROLES, named_roles, portable_settings, transformers_config
from ..tokenizer.tokenizer import Tokenizer
from ..tokenizer.vocabulary import Vocabulary


class Change(NamedTuple):
    """What training makes of a vocabulary: it removes these tokens, and then adds these merges."""

    merges: Merges
    removed: Sequence[str] = ()


class Base:
    """Each way to use a base is a subclass. Creating one checks that the tokenizer is byte-level BPE."""

    flag: ClassVar[str]
    verb: ClassVar[str]  # for "it cannot be ..."

    def __init__(self, name: str, roles: dict[str, str], output_dir: Location, *, cache_dir: str | None) -> None:
        """`roles` override the tokenizer's own."""
        self.name = shown(name)
        self._roles = roles
        self._cache_dir = cache_dir
        self._lookup: Future[dict[str, str]] | None = None
        self.tokenizer = base = Tokenizer.from_pretrained(name, cache_dir=cache_dir, flag=self.flag)
        try:
            require_byte_level_bpe(base.config)
        except NotNativeError as reason:
            raise TokenmillError(
                f"{self.flag} {name} cannot be {self.verb}: {reason}. Pass a byte-level BPE tokenizer, such as GPT-2's."
            ) from None
        if base.files.lie_in(output_dir):
            raise TokenmillError(f"{self.flag} {name} would be overwritten. Choose another --output_dir.")
        for role, token in roles.items():
            if token not in base.vocab:
                raise TokenmillError(f"--{role} {token!r} is not in the vocabulary of {name}. Pass one that is.")
        self.added_tokens = [token["content"] for token in base.config["added_tokens"]]
        # On loading, the library numbers an added token that the model lacks after the model's last id.
        self.model = base.config["model"] | {"vocab": base.vocab}

    @property
    def pipeline(self) -> Json:
        """A tokenizer.json whose steps cut the corpus into words."""
        config = self.tokenizer.config
        return config | {"model": config["model"] | {"unk_token": None, "byte_fallback": False}}

    def complete(self, vocabulary: Vocabulary) -> Vocabulary:
        """Fill in what the base decides, and check that this size can be made from it."""
        raise NotImplementedError

    def save(self, change: Change, vocabulary: Vocabulary, folder: Path) -> int:
        """Write the new tokenizer's files. Returns its number of ids."""
        raise NotImplementedError

    def look_up_roles(self) -> Future[dict[str, str]]:
        """Start on `_class_roles` in a thread, once. It imports transformers, which takes as long as merging."""
        if self._lookup is None:
            pool = ThreadPoolExecutor(1)
            self._lookup = pool.submit(self._class_roles)
            pool.shutdown(wait=False)
        return self._lookup

    def _named_tokens(self) -> set[str]:
        """The added tokens, and any other that has a role or whose id the files mention."""
        base = self.tokenizer
        ids = mentioned_ids(self._stored_config(), portable_settings(base.files))
        named = {*self.added_tokens, *(base.roles | named_roles(base.files) | self._roles).values()}
        named.add(self.model["unk_token"])
        return {token for token, token_id in base.vocab.items() if token in named or token_id in ids}

    def _stored_config(self) -> Json:
        """Not `tokenizer.config`, which has lost the post-processor and the other settings that encoding ignores."""
        content = self.tokenizer.files.contents[TOKENIZER_FILE].removeprefix(codecs.BOM_UTF8)
        stored = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
        return {key: None if key == "model" else msgspec.json.decode(value) for key, value in stored.items()}

    def _save_model(self, model: Json, vocabulary: Vocabulary, folder: Path) -> int:
        """Write the base's files around another model, whose vocab holds the added tokens too."""
        vocab = model["vocab"]
        config = self._stored_config() | {"model": model}
        settings = self._settings(vocabulary, vocab)
        renumber(config, settings, {old: vocab[token] for token, old in self.tokenizer.vocab.items() if token in vocab})
        save_tokenizer(BaseTokenizer(tokenizers.Tokenizer.from_str(json.dumps(config))), settings, folder)
        for name, template in self.tokenizer.files.templates.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(template)
        return max(vocab.values()) + 1

    def _settings(self, vocabulary: Vocabulary, vocab: dict[str, int]) -> Json:
        base = self.tokenizer
        class_roles = {role: token for role, token in self.look_up_roles().result().items() if token in vocab}
        roles = base.roles | class_roles | named_roles(base.files) | self._roles
        return portable_settings(base.files) | transformers_config(base.config, roles, vocabulary.model_max_length)

    def _class_roles(self) -> dict[str, str]:
        """Many tokenizers leave some roles to their transformers class, which the new files do not name."""
        files = self.tokenizer.files
        names_class = files.read_settings(CONFIG_FILE).get("tokenizer_class", files.read_settings("config.json"))
        if not names_class or names_class == "PreTrainedTokenizerFast":
            return {}
        from transformers import AutoTokenizer

        try:
            loaded = AutoTokenizer.from_pretrained(
                files.loadable_name, cache_dir=self._cache_dir, trust_remote_code=False
            )
        except (OSError, ValueError):  # it needs remote code, so its files are all that we go by
            return {}
        return {role: getattr(loaded, role) for role in ALL_ROLES}
