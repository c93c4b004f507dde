"""A special token's text inside a message stays text: find where it went, and encode it so."""

import bisect
import itertools
import json
import re
import secrets
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import tokenizers

from ..corpus.conversations import Conversation
from ..tokenizer.reference import load_model, sharing_model, without_tokens
from ..tokenizer.tokenizer import Tokenizer
from .marks import FENCE, Layout, any_of, positions
from .template import Program, RefusedError

_BREAK = f"{FENCE}!"  # put inside a special token's text


class SpecialTexts:
    def __init__(self, tokens: Iterable[str]) -> None:
        tokens = list(tokens)
        self._first_characters = {token[0] for token in tokens}
        self._pattern = re.compile(any_of(tokens))
        self._in_json = re.compile(any_of(json.dumps(token, ensure_ascii=False)[1:-1] for token in tokens))

    def occur_in(self, text: str) -> bool:
        return any(map(text.__contains__, self._first_characters)) and self._pattern.search(text) is not None

    def find_literals(self, program: Program, conversation: Conversation, layout: Layout, text: str) -> list[int]:
        """Where the special tokens start, in the rendered `text`, that came from the conversation."""
        is_in_record = self._in_json.search(msgspec.json.encode(conversation).decode())
        if not is_in_record and not self.occur_in("".join(layout.texts)):  # two pieces may join up into one
            return []
        gaps = positions(layout.parts, [(number, 0) for number in range(len(layout.gaps))])
        breaks = self._breaks(program, conversation, text)
        literals = []
        for found in self._pattern.finditer(text):
            gap = bisect.bisect_right(gaps, found.start()) - 1
            if found.end() > gaps[gap] + len(layout.gaps[gap]) or found.start() in breaks:
                literals.append(found.start())
        return literals

    def _breaks(self, program: Program, conversation: Conversation, text: str) -> set[int]:
        """Gaps hold some of a record too, such as its tools. So each special token is broken, and the breaks sought.

        Where that changes the text, the template reads the token as markup, as many read an assistant's </think>.
        """
        seen: dict[tuple[str, str], None] = {}  # each token, with the role of whoever wrote it

        def attempt(spared: set[tuple[str, str]]) -> set[int] | None:
            def broken(value: Any, role: str) -> Any:
                def change(found: re.Match[str]) -> str:
                    seen[role, found[0]] = None
                    return found[0] if (role, found[0]) in spared else found[0][0] + _BREAK + found[0][1:]

                return _with_texts(value, lambda each: self._pattern.sub(change, each))

            messages = [broken(message, message["role"]) for message in conversation.messages]
            try:
                changed = Conversation(messages, broken(conversation.tools, ""), broken(conversation.variables, ""))
                parts = program.render(changed).split(_BREAK)
            except RefusedError:
                return None
            return {end - 1 for end in itertools.accumulate(map(len, parts[:-1]))} if "".join(parts) == text else None

        if (breaks := attempt(set())) is not None:
            return breaks
        everything = set(seen)
        return set().union(*(attempt(everything - {each}) or () for each in everything))


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _with_texts(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_texts(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


class LiteralEncoder:
    """Encodes a text of which only some special tokens count.

    Those are replaced by aliases, which are added tokens with the same settings, in a reference that reads no
    special token. So the text around them is cut, stripped and prefixed exactly as it would have been.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        """`tokenizer` reads special tokens."""
        self._secret = f"{secrets.randbelow(10**18):018d}"
        self._reference = sharing_model(tokenizer.reference)
        self._specials = {token["id"]: token for token in tokenizer.config["added_tokens"] if token["special"]}
        settings = ("single_word", "lstrip", "rstrip", "normalized")
        self._reference.add_tokens(
            [
                tokenizers.AddedToken(self._alias(token_id), **{name: token[name] for name in settings})
                for token_id, token in self._specials.items()
            ]
        )
        self._real_ids = {self._reference.token_to_id(self._alias(each)): each for each in self._specials}
        if not tokenizer.is_byte_level:
            self._reference.model = load_model(without_tokens(tokenizer.config["model"], tokenizer.special_tokens))
        self._reference.encode_special_tokens = True

    def _alias(self, token_id: int) -> str:
        return f"<{self._secret}{token_id}>"

    def encode(
        self, text: str, parsed: tokenizers.Encoding, literals: list[int]
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and each one's offsets in `text`. `parsed` is the text with all its special tokens read."""
        parts = []
        alias_ends = [0]  # in the text with aliases
        shifts = [0]  # how much longer that text is, from each of those on
        done = 0
        is_literal = set(literals).__contains__
        for token_id, (start, end) in zip(parsed.ids, parsed.offsets, strict=True):
            token = self._specials[token_id]["content"] if token_id in self._specials else ""
            start = text.find(token, start, end) if token else -1
            if start >= 0 and not is_literal(start):
                parts += [text[done:start], self._alias(token_id)]
                done = start + len(token)
                shifts.append(shifts[-1] + len(parts[-1]) - len(token))
                alias_ends.append(done + shifts[-1])
        encoding = self._reference.encode("".join([*parts, text[done:]]), add_special_tokens=False)
        tokens = zip(encoding.ids, encoding.tokens, strict=True)
        ids = [self._real_ids[token_id] if self._secret in token else token_id for token_id, token in tokens]

        def in_text(at: int) -> int:
            return at - shifts[bisect.bisect_right(alias_ends, at) - 1]

        return ids, [(in_text(start), in_text(end)) for start, end in encoding.offsets]
