"""Load a tokenizer that training starts from, and write the files of the one that is made from it."""

import codecs
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import msgspec
import tokenizers
from tokenizers.implementations.base_tokenizer import BaseTokenizer

from ..arguments.new_tokenizer import Vocabulary
from ..errors import TokenmillError
from ..storage.locations import Location, shown
from ..tokenizer.backend import Backend
from ..tokenizer.files import (
    ALL_ROLES,
    BASE_FILE,
    BYTE_OF,
    CONFIG_FILE,
    FALLBACK_TOKENS,
    SPACE_MARK,
    TOKENIZER_FILE,
    Json,
    flatten,
    named_roles,
    portable_settings,
    transformers_config,
)
from ..tokenizer.patterns import SENTENCEPIECE_WORDS
from ..tokenizer.recognise import NotNativeError, require_adaptable
from .building import Merges, save_tokenizer
from .merging import CutWords, Mixture, continue_merges, frequent_characters

logger = logging.getLogger(__name__)


class Change(NamedTuple):
    """Training removes these tokens from a vocabulary, and then adds these merges."""

    merges: Merges
    removed: Sequence[str] = ()
    characters: Sequence[str] = ()  # that get tokens before the merges, in a model that spelled them in bytes

    @property
    def new_tokens(self) -> list[str]:
        """Return the tokens that are added, in order."""
        return [*self.characters, *(left + right for left, right in self.merges)]


class Base:
    """Each way to use a base is a subclass. Creating one checks that the tokenizer can be adapted."""

    flag: ClassVar[str]
    verb: ClassVar[str]  # for "it cannot be ..."

    def __init__(self, name: str, roles: dict[str, str], output_dir: Location, *, cache_dir: str | None) -> None:
        """Load and check the base. `roles` override its own."""
        self.name = shown(name)
        self._roles = roles
        self._cache_dir = cache_dir
        self._lookup: Future[dict[str, str]] | None = None
        self.tokenizer = base = Backend.from_pretrained(name, cache_dir=cache_dir, flag=self.flag)
        try:
            require_adaptable(base.config)
        except NotNativeError as reason:
            raise TokenmillError(
                f"{self.flag} {name} cannot be {self.verb}: {reason}. "
                "Pass a byte-level BPE tokenizer, such as GPT-2's, or one like Mistral's."
            ) from None
        if base.files.lie_in(output_dir):
            raise TokenmillError(f"{self.flag} {name} would be overwritten. Choose another --output_dir.")
        if not base.is_byte_level:
            logger.info(
                "%s is SentencePiece-style, so the result is a tokenizer.json, with no tokenizer.model.", self.name
            )
        self.added_tokens = [token["content"] for token in base.config["added_tokens"]]
        # On loading, the library numbers an added token that the model lacks after the model's last id.
        self.model = base.config["model"] | {"vocab": base.vocab}

    @property
    def pipeline(self) -> Json:
        """Return a tokenizer.json whose steps cut the corpus into words."""
        config = self.tokenizer.config
        if not self.tokenizer.is_byte_level:
            words = {
                "type": "Split",
                "pattern": {"Regex": SENTENCEPIECE_WORDS},
                "behavior": "Isolated",
                "invert": False,
            }
            config = config | {
                "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*flatten(config["pre_tokenizer"]), words]}
            }
        return config | {"model": config["model"] | {"unk_token": None, "byte_fallback": False}}

    def complete(self, vocabulary: Vocabulary) -> Vocabulary:
        """Fill in what the base decides, and check that this size can be made from it."""
        for role, token in self._roles.items():
            if token not in self.tokenizer.vocab and token not in vocabulary.special_tokens:
                raise TokenmillError(
                    f"--{role} {token!r} is not in the vocabulary of {self.name}. Pass one that is, or add it with "
                    "--extend_tokenizer and --special_tokens."
                )
        return vocabulary

    def learn(self, words: Mixture, vocabularies: list[Vocabulary], *, show_progress: bool) -> dict[int, Change]:
        """Return the change for each vocabulary size. The largest comes first in `vocabularies`."""
        raise NotImplementedError

    @property
    def alphabet(self) -> list[str]:
        """Return the tokens that any text can be spelled in."""
        return list(BYTE_OF) if self.tokenizer.is_byte_level else [*FALLBACK_TOKENS, SPACE_MARK]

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

    def _grown(
        self, words: Mixture, model: Json, wanted: dict[int, int], vocabulary: Vocabulary, show_progress: bool
    ) -> dict[int, Change]:
        """Return up to `wanted[size]` new tokens for each size. Sizes with the same characters share a merge run."""
        missing = [] if self.tokenizer.is_byte_level else frequent_characters(words, model["vocab"])
        runs: dict[int, Merges] = {}
        changes = {}
        for size, count in sorted(wanted.items(), reverse=True):
            characters = missing[: (count + 1) // 2]  # so that a script of thousands leaves room for merges
            if len(characters) not in runs:
                first_id = max(model["vocab"].values()) + 1
                grown = model | {"vocab": model["vocab"] | {each: i for i, each in enumerate(characters, first_id)}}
                runs[len(characters)] = continue_merges(
                    CutWords(words.counted, grown, is_byte_level=self.tokenizer.is_byte_level).cut,
                    words.min_count,
                    grown,
                    added_tokens=[*self.added_tokens, *vocabulary.special_tokens],
                    how_many=count - len(characters),
                    vocabulary=vocabulary,
                    show_progress=show_progress,
                    is_byte_level=self.tokenizer.is_byte_level,
                )
            changes[size] = Change(runs[len(characters)][: count - len(characters)], characters=characters)
        return changes

    def _named_tokens(self) -> set[str]:
        """Return the added tokens, and any other that has a role or whose id the files mention."""
        base = self.tokenizer
        ids = mentioned_ids(self._stored_config(), portable_settings(base.files))
        named = {*self.added_tokens, *(base.roles | named_roles(base.files) | self._roles).values()}
        named.add(self.model["unk_token"])
        return {token for token, token_id in base.vocab.items() if token in named or token_id in ids}

    def _stored_config(self) -> Json:
        """Return tokenizer.json without its model. `tokenizer.config` lacks the post-processor and other settings."""
        content = self.tokenizer.files.contents[TOKENIZER_FILE].removeprefix(codecs.BOM_UTF8)
        stored = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
        return {key: None if key == "model" else msgspec.json.decode(value) for key, value in stored.items()}

    def _save_model(self, model: Json, vocabulary: Vocabulary, folder: Path) -> int:
        """Write the base's files around another model, whose vocab holds the added tokens too."""
        vocab = model["vocab"]
        config = self._stored_config() | {"model": model}
        known = set(self.added_tokens)
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
        special = [
            {"id": vocab[each], "content": each, **flags} for each in vocabulary.special_tokens if each not in known
        ]
        settings = self._settings(vocabulary, vocab, special)
        renumber(config, settings, {old: vocab[token] for token, old in self.tokenizer.vocab.items() if token in vocab})
        config["added_tokens"] = [*(config.get("added_tokens") or ()), *special]
        if special and "added_tokens_decoder" in settings:
            settings["added_tokens_decoder"] |= {
                str(each["id"]): {"content": each["content"], **flags} for each in special
            }
        made = BaseTokenizer(tokenizers.Tokenizer.from_str(json.dumps(config)))
        save_tokenizer(made, settings, folder, with_model=self.tokenizer.is_byte_level)
        (folder / BASE_FILE).parent.mkdir()  # so that validation can show what each source has gained or lost
        (folder / BASE_FILE).write_bytes(self.tokenizer.files.contents[TOKENIZER_FILE])
        for name, template in self.tokenizer.files.templates.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(template)
        return max(vocab.values()) + 1

    def _settings(self, vocabulary: Vocabulary, vocab: dict[str, int], special: list[Json]) -> Json:
        base = self.tokenizer
        class_roles = {role: token for role, token in self.look_up_roles().result().items() if token in vocab}
        roles = base.roles | class_roles | named_roles(base.files) | self._roles
        config = base.config | {"added_tokens": base.config["added_tokens"] + special}
        return portable_settings(base.files) | transformers_config(config, roles, vocabulary.model_max_length)

    def _class_roles(self) -> dict[str, str]:
        """Return the roles that the base leaves to its transformers class, which the new files do not name."""
        files = self.tokenizer.files
        names_class = files.read_settings(CONFIG_FILE).get("tokenizer_class", files.read_settings("config.json"))
        if not names_class or names_class == "PreTrainedTokenizerFast":
            return {}
        from transformers import AutoTokenizer

        try:
            loaded = AutoTokenizer.from_pretrained(
                files.loadable_name, cache_dir=self._cache_dir, trust_remote_code=False
            )
        except Exception:  # it needs remote code or tokenizers 1.0, so its files are all that we go by
            return {}
        return {role: getattr(loaded, role) for role in ALL_ROLES}


Place = tuple[Any, Any]  # a list or an object, and the index or key of an id in it


def mentioned_ids(config: Json, settings: Json) -> set[int]:
    """Return the ids that tokenizer.json (`config`) and its `settings` mention outside the vocabulary."""
    return {holder[key] for holder, key in _places(config, settings)}


def renumber(config: Json, settings: Json, new_ids: Mapping[int, int]) -> None:
    """Change both files in place, but for the model. `new_ids` maps old ids to new ones."""
    for holder, key in _places(config, settings):
        holder[key] = new_ids.get(holder[key], holder[key])
    if listed := settings.get("added_tokens_decoder"):
        moved = {new_ids.get(int(old), int(old)): token for old, token in listed.items()}
        settings["added_tokens_decoder"] = {str(new): token for new, token in moved.items()}


def _places(config: Json, settings: Json) -> Iterator[Place]:
    yield from ((token, "id") for token in config.get("added_tokens") or ())
    if config.get("padding"):
        yield config["padding"], "pad_id"
    yield from _in_post_processor(config.get("post_processor") or {})
    for key, value in settings.items():
        if key.endswith("_token_id") and isinstance(value, list):
            yield from ((value, index) for index in range(len(value)))
        elif key.endswith("_token_id") and isinstance(value, int):
            yield settings, key


def _in_post_processor(step: Json) -> Iterator[Place]:
    for inner in step.get("processors", ()):
        yield from _in_post_processor(inner)
    yield from ((step[key], 1) for key in ("cls", "sep") if key in step)
    for special in step.get("special_tokens", {}).values():
        yield from ((special["ids"], index) for index in range(len(special["ids"])))


class Retraining(Base):
    """This learns a new vocabulary in the base's pipeline, as transformers' `train_new_from_iterator` does.

    Ids go to the special tokens, the 256 bytes, the merges and the other added tokens, in that order.
    """

    flag = "--pipeline_from"
    verb = "trained anew"

    @property
    def pipeline(self) -> Json:
        """Return the base's steps with no added token, whose text in the corpus is ordinary, as in transformers."""
        config = super().pipeline
        return config | {"added_tokens": [], "model": config["model"] | {"vocab": {}, "merges": []}}

    def complete(self, vocabulary: Vocabulary) -> Vocabulary:
        super().complete(vocabulary)
        given = {*self.added_tokens, *self.alphabet}
        if ordinary := sorted(self._named_tokens() - given):
            raise TokenmillError(
                f"{ordinary[0]!r} has a role or a fixed place in {self.name}, but is no added token, so a new "
                "vocabulary may lack it. Make it an added token there, or choose another."
            )
        if vocabulary.vocab_size < len(given):
            raise TokenmillError(
                f"A vocabulary of {vocabulary.vocab_size:,} is too small for the added tokens of {self.name} and the "
                f"256 bytes. Pass at least {len(given):,} in --vocab_size and --sweep_vocab_sizes."
            )
        special_tokens = [token for token in self.tokenizer.special_tokens if token not in self.alphabet]
        return msgspec.structs.replace(vocabulary, special_tokens=special_tokens)

    def learn(self, words: Mixture, vocabularies: list[Vocabulary], *, show_progress: bool) -> dict[int, Change]:
        """Learn a model over characters, by growing one that has only its alphabet. Byte-level ones train as usual."""
        tokens = dict.fromkeys([*self.alphabet, *self.added_tokens])
        model = self.model | {"vocab": {token: token_id for token_id, token in enumerate(tokens)}, "merges": []}
        return self._grown(
            words,
            model,
            {each.vocab_size: each.vocab_size - len(tokens) for each in vocabularies},
            vocabularies[0],
            show_progress,
        )

    def save(self, change: Change, vocabulary: Vocabulary, folder: Path) -> int:
        """Write the new tokenizer's files. The last merges make way for the added tokens that are not special."""
        special = set(vocabulary.special_tokens)
        tokens = {*self.added_tokens, *self.alphabet, *change.characters}
        merges = []
        for left, right in change.merges:
            if left + right in special:
                raise TokenmillError(
                    f"The special token {left + right!r} of {self.name} collides with a token learned from the corpus, "
                    "and would share its id. Take its text out of the corpus, or rename it."
                )
            tokens.add(left + right)
            if len(tokens) > vocabulary.vocab_size:
                break
            merges.append((left, right))
        learned = [left + right for left, right in merges]
        in_order = dict.fromkeys(
            [*vocabulary.special_tokens, *self.alphabet, *change.characters, *learned, *self.added_tokens]
        )
        vocab = {token: token_id for token_id, token in enumerate(in_order)}
        return self._save_model(self.model | {"vocab": vocab, "merges": merges}, vocabulary, folder)
