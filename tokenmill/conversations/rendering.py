"""A conversation's text, which of it is learned, and which special tokens in it are the template's own."""

import functools
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from ..corpus.conversations import Conversation
from .generation import marked_edges
from .literals import SpecialTexts
from .marks import FENCE, GENERATION_MARKS, Layout, Marker, Place, UncertainError, any_of, positions
from .spec import Chat
from .template import Program, RefusedError
from .turns import TAG, Turns

CACHED_SHAPES = 1 << 10
CACHED_SETTINGS = 16


class Rendered(NamedTuple):
    text: str
    edges: list[int]  # where each learned stretch starts and ends, in characters
    literals: list[int]  # where the special tokens start that are only a message's text
    emptied_turns: int = 0  # learned turns that say something, of which the template prints nothing


class _Skeleton(NamedTuple):
    """How conversations of one shape are rendered, if the template does no more than copy or trim their texts."""

    parts: list[str]  # gaps, and room for the pieces
    messages: list[int]  # each piece's
    edges: list[Place]


class Renderer:
    """For one compiled template. `special_tokens` are those that stay text inside a message."""

    def __init__(self, chat: Chat, source: str, added_tokens: Iterable[str], special_tokens: Iterable[str]) -> None:
        self._program = Program(source, chat.template.special_tokens)
        self._loss_on = chat.loss_on
        self._specials = SpecialTexts(special_tokens)
        self._markers = [Marker(self._program.sought, marks_calls=marks_calls) for marks_calls in (True, False)]
        markers = re.compile(f"{any_of(token for token in added_tokens if token.strip())}|{TAG}")
        self._turns = functools.lru_cache(CACHED_SETTINGS)(functools.partial(Turns, self._program, markers))
        self._skeleton = functools.lru_cache(CACHED_SHAPES)(self._make_skeleton)

    def render(self, conversation: Conversation) -> Rendered:
        """Raises `RefusedError` or `UncertainError`."""
        text = self._program.render(conversation)
        return self._by_skeleton(conversation, text) or self._by_marks(conversation, text)

    def _by_skeleton(self, conversation: Conversation, text: str) -> Rendered | None:
        """Most conversations are only roles and contents, and need no rendering but the real one."""
        messages = conversation.messages
        contents = [message.get("content") for message in messages if len(message) == 2]
        if conversation.tools or len(contents) < len(messages) or set(map(type, contents)) != {str}:
            return None
        variables = msgspec.json.encode(conversation.variables)
        if self._specials.occur_in("".join([variables.decode(), *contents])):  # type: ignore[list-item]
            return None
        roles = tuple([message["role"] for message in messages])
        skeleton = self._skeleton(roles, tuple(conversation.unlearned), variables)
        if skeleton is None:
            return None
        parts = skeleton.parts.copy()
        parts[1::2] = [contents[message] for message in skeleton.messages]  # type: ignore[misc]
        if "".join(parts) != text:
            parts[1::2] = map(str.strip, parts[1::2])
            if "".join(parts) != text:
                return None
        return Rendered(text, positions(parts, skeleton.edges), [])

    def _make_skeleton(self, roles: tuple[str, ...], unlearned: tuple[int, ...], variables: bytes) -> _Skeleton | None:
        messages = [{"role": role, "content": "x"} for role in roles]
        conversation = Conversation(messages, None, msgspec.json.decode(variables), list(unlearned))
        try:
            marked, layout = self._lay_out(conversation, self._markers[0])
            edges = self._edges(layout, marked, conversation, self._markers[0])
        except (RefusedError, UncertainError):
            return None
        if self._count_emptied(layout, marked):
            return None
        return _Skeleton(list(map(sys.intern, layout.parts)), [piece.message for piece in layout.pieces], edges)

    def _by_marks(self, conversation: Conversation, text: str) -> Rendered:
        """With ever fewer marks, until they change nothing. With none, each turn must extend the text before it."""
        for marker in (*self._markers, None):
            try:
                marked, layout = self._lay_out(conversation, marker)
                if "".join(layout.parts) != text:
                    continue
                edges = positions(layout.parts, self._edges(layout, marked, conversation, marker))
            except RefusedError:
                continue
            except UncertainError as doubt:
                if marker:  # fewer marks would only hide what is wrong
                    raise
                raise UncertainError(f"the template reworks the messages' text, and {doubt}") from None
            literals = self._specials.find_literals(self._program, conversation, layout, text)
            return Rendered(text, edges, literals, self._count_emptied(layout, marked))
        raise UncertainError("the template reworks its generation blocks")

    def _lay_out(self, conversation: Conversation, marker: Marker | None) -> tuple[Conversation, Layout]:
        """The conversation with marks, and what the template makes of it."""
        if marker:
            messages = [marker.mark(message, place) for place, message in enumerate(conversation.messages)]
            conversation = msgspec.structs.replace(conversation, messages=messages)
        return conversation, Layout(self._program.render(conversation, marks=GENERATION_MARKS))

    def _wanted(self, conversation: Conversation) -> list[int]:
        return conversation.learned()[-1 if self._loss_on == "last_assistant" else 0 :]

    def _count_emptied(self, layout: Layout, marked: Conversation) -> int:
        absent = (marked.messages[turn] for turn in self._wanted(marked) if not layout.piece_counts[turn])
        return sum(FENCE in str(message) for message in absent)

    def _edges(self, layout: Layout, marked: Conversation, plain: Conversation, marker: Marker | None) -> list[Place]:
        if self._loss_on == "all":
            return [(0, 0), (len(layout.pieces), len(layout.gaps[-1]))]
        if self._program.has_generation_marks:
            answers = [place for place, message in enumerate(plain.messages) if message["role"] == "assistant"]
            return marked_edges(layout, answers, self._wanted(plain))
        turns = self._turns(msgspec.json.encode(plain.variables), bool(plain.tools))
        shapes = list(map(marker.shape_of, plain.messages)) if marker else []
        edges: list[Place] = []
        for turn in self._wanted(plain):
            try:
                start, end = turns.edges(layout, marked, shapes, turn)
                if edges and start < edges[-1]:
                    raise UncertainError("its turn starts before the one before it has ended")
            except UncertainError as doubt:
                raise UncertainError(f"for message {turn + 1}, {doubt}") from None
            edges += [start, end]
        return edges
