"""Load the *base*, a tokenizer that training starts from, and put its pipeline and settings around a new model."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from ..arguments import TrainArguments
from ..arguments.new_tokenizer import Vocabulary, resolve_vocabulary
from ..errors import TokenmillError
from ..storage.locations import Location, shown
from ..tokenizer.backend import Backend
from ..tokenizer.files import (
    ALL_ROLES,
    BYTE_OF,
    CONFIG_FILE,
    FALLBACK_TOKENS,
    SPACE_MARK,
    Json,
    NotNativeError,
    flatten,
    isolating_split,
    missing_bytes,
    named_roles,
    portable_settings,
    transformers_config,
)
from ..tokenizer.patterns import SENTENCEPIECE_WORDS
from ..tokenizer.recognise import require_adaptable

logger = logging.getLogger(__name__)
_VERBS = {"extend_tokenizer": "extended", "prune_tokenizer": "pruned", "pipeline_from": "trained anew"}
Pair = tuple[str, str]
Place = tuple[Any, Any]  # a list or an object, and the index or key of an id in it


class Base:
    """This is the tokenizer that `argument` names. Creating one checks that it can be adapted."""

    def __init__(self, argument: str, arguments: TrainArguments, output_dir: Location) -> None:
        name, flag = getattr(arguments, argument), f"--{argument}"
        self.argument = argument
        self.name = shown(name)
        self._cache_dir = arguments.cache_dir
        self._given_roles = resolve_vocabulary(arguments).roles  # which override its own
        self.tokenizer = base = Backend.from_pretrained(name, cache_dir=arguments.cache_dir, flag=flag)
        try:
            require_adaptable(base.config)
        except NotNativeError as reason:
            raise TokenmillError(
                f"{flag} {self.name} cannot be {_VERBS[argument]}: {reason}. "
                "Pass a byte-level BPE tokenizer, such as GPT-2's, or one like Mistral's."
            ) from None
        if base.files.lie_in(output_dir):
            raise TokenmillError(f"{flag} {self.name} would be overwritten. Choose another --output_dir.")
        if not base.is_byte_level:
            message = "%s is SentencePiece-style, so the result is a tokenizer.json, with no tokenizer.model."
            logger.info(message, self.name)
        if argument != "pipeline_from" and (missing := missing_bytes(base.config)):
            logger.info(
                f"{self.name} has no token for {len(missing)} byte(s) that text can hold, such as 0x{missing[0]:02X}. "
                "The new tokenizer will drop them as it does."
            )
        self.added_tokens = [token["content"] for token in base.config["added_tokens"]]
        self.alphabet = list(BYTE_OF) if base.is_byte_level else [*FALLBACK_TOKENS, SPACE_MARK]  # spells any text
        # On loading, the library numbers an added token that the model lacks after the model's last id.
        self.model = base.config["model"] | {"vocab": base.vocab}

    @property
    def pipeline(self) -> Json:
        """Return a tokenizer.json whose steps cut the corpus into words."""
        config = self.tokenizer.config
        config = config | {"model": config["model"] | {"unk_token": None, "byte_fallback": False}}
        if not self.tokenizer.is_byte_level:
            steps = [*flatten(config["pre_tokenizer"]), isolating_split(SENTENCEPIECE_WORDS)]
            config["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
        if self.argument == "pipeline_from":  # as in transformers, an added token's text is then ordinary
            config |= {"added_tokens": [], "model": config["model"] | {"vocab": {}, "merges": []}}
        return config

    def named_tokens(self) -> set[str]:
        """Return the added tokens, and any other that has a role or whose id the files mention."""
        base = self.tokenizer
        ids = {holder[key] for holder, key in _places(base.files.read_steps(), portable_settings(base.files))}
        roles = base.roles | named_roles(base.files) | self._given_roles
        named = {*self.added_tokens, *roles.values(), self.model["unk_token"]}
        return {token for token, token_id in base.vocab.items() if token in named or token_id in ids}

    @cached_property
    def parts(self) -> dict[str, Pair]:
        """Return the two tokens that each is made from.

        A vocabulary that came from tiktoken lists every way to halve a token. Only one of them ever runs: a span that
        no merge crosses is always cut the same way, so it is the last merge on the token's own bytes.
        """
        listed = defaultdict(list)
        for left, right in self.ranks:
            listed[left + right].append((left, right))
        return {
            token: (len(pairs) > 1 and _last_merge(token, self.ranks)) or pairs[0] for token, pairs in listed.items()
        }

    @cached_property
    def ranks(self) -> dict[Pair, int]:
        return {(left, right): rank for rank, (left, right) in enumerate(self.model["merges"])}

    @cached_property
    def fixed_tokens(self) -> set[str]:
        """Return the tokens that pruning must keep: the alphabet, the named ones, and what those are made from."""
        characters = [] if self.tokenizer.is_byte_level else map(chr, range(0x80))  # which as bytes would never merge
        waiting = self.named_tokens() | self.model["vocab"].keys() & {*self.alphabet, *characters}
        fixed: set[str] = set()
        while waiting:
            fixed |= waiting
            waiting = {part for token in waiting for part in self.parts.get(token, ())} - fixed
        return fixed

    @cached_property
    def class_roles(self) -> dict[str, str]:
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

    def around(self, model: Json, vocabulary: Vocabulary) -> tuple[Json, Json]:
        """Return tokenizer.json and tokenizer_config.json for another model, whose vocab holds the added tokens too."""
        base = self.tokenizer
        vocab = model["vocab"]
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
        new = {
            vocab[each]: {"content": each, **flags}
            for each in vocabulary.special_tokens
            if each not in self.added_tokens
        }
        entries = [{"id": token_id, **token} for token_id, token in new.items()]
        class_roles = {role: token for role, token in self.class_roles.items() if token in vocab}
        roles = base.roles | class_roles | named_roles(base.files) | self._given_roles
        outline = base.config | {"added_tokens": base.config["added_tokens"] + entries}
        settings = portable_settings(base.files) | transformers_config(outline, roles, vocabulary.model_max_length)
        config = base.files.read_steps() | {"model": model}
        moved = {old: vocab[token] for token, old in base.vocab.items() if token in vocab}
        for holder, key in _places(config, settings):
            holder[key] = moved.get(holder[key], holder[key])
        config["added_tokens"] = [*(config.get("added_tokens") or ()), *entries]
        if (listed := settings.get("added_tokens_decoder")) is not None:
            by_id = {moved.get(int(old), int(old)): token for old, token in listed.items()} | new
            settings["added_tokens_decoder"] = {str(token_id): token for token_id, token in by_id.items()}
        return config, settings


def _places(config: Json, settings: Json) -> Iterator[Place]:
    """Yield where tokenizer.json (`config`) and its `settings` mention an id, outside the vocabulary."""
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


def _last_merge(token: str, ranks: Mapping[Pair, int]) -> Pair | None:
    """Return the last merge on a token's own bytes, or None if the merges do not reach it."""
    parts = list(token)
    while len(parts) > 2:
        found = [(ranks[pair], at) for at, pair in enumerate(itertools.pairwise(parts)) if pair in ranks]
        if not found:
            return None
        _, at = min(found)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    left, right = parts
    return (left, right) if (left, right) in ranks else None
