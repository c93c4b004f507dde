"""A probe renders a conversation only up to some turn, to see what the template writes there."""

import functools
from typing import Any, Literal, NamedTuple

import msgspec

from ..corpus.conversations import Conversation, Message
from .marks import Layout, Piece, marked, renumbered
from .template import Program, RefusedError

CACHED_PROBES = 1 << 12
_STAND_IN = 10**9  # as the number of a message that a probe adds
_ANSWER = Piece(_STAND_IN, 0, 0)
_QUESTION = Piece(_STAND_IN, 1, 0)
_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "F.", "parameters": {"type": "object", "properties": {}, "required": []}},
}

# What a probe looks at: the text's end, without and with the generation prompt; what precedes an added answer, where
# that is the last message and where it is not; and what follows it there.
Look = Literal["end", "prompt", "before last answer", "before earlier answer", "after earlier answer"]


class Tail(NamedTuple):
    """A gap of a probe, and the piece before it, if there is one."""

    piece: Piece | None
    text: str


class Prober:
    """For one template, with one set of variables. A probe gives None if the template refuses it."""

    def __init__(self, program: Program, variables: bytes, has_tools: bool) -> None:
        self._program = program
        self._setting = Conversation([], [_TOOL] if has_tools else None, msgspec.json.decode(variables))
        self.of_shapes = functools.lru_cache(CACHED_PROBES)(self._of_shapes)

    def of_question(self, look: Look) -> str:
        """The gap alone, where there is nothing but a question."""
        tails = (self._of([_message("user", Piece(0, 0, 0), as_parts)], look) for as_parts in (False, True))
        return next((tail.text for tail in tails if tail and tail.piece), "")

    def _of_shapes(self, messages: tuple[bytes, ...], look: Look) -> Tail | None:
        """From hollow messages as JSON."""
        return self._of([msgspec.json.decode(renumbered(each, place)) for place, each in enumerate(messages)], look)

    def _of(self, messages: list[Message], look: Look) -> Tail | None:
        return self.of(msgspec.structs.replace(self._setting, messages=messages), look)

    def of(self, conversation: Conversation, look: Look) -> Tail | None:
        """From marked messages."""
        messages = conversation.messages
        as_parts = any(isinstance(each.get("content"), list) for each in messages if each["role"] == "user")
        if "answer" in look:
            messages = [*messages, _message("assistant", _ANSWER, as_parts)]
        if "earlier" in look:
            messages.append(_message("user", _QUESTION, as_parts))
        try:
            extended = msgspec.structs.replace(conversation, messages=messages)
            layout = Layout(self._program.render(extended, prompt=look == "prompt"))
        except RefusedError:
            return None
        gap = len(layout.pieces)
        if "answer" in look:
            if _ANSWER not in layout.gap_after:
                return None
            gap = layout.gap_after[_ANSWER] - look.startswith("before")
        piece = layout.pieces[gap - 1] if gap else None
        is_out_of_order = piece and piece.message == _STAND_IN and not look.startswith("after")
        return None if is_out_of_order else Tail(piece, layout.gaps[gap])


def _message(role: str, piece: Piece, as_parts: bool) -> Message:
    text = marked("x", piece.message, piece.number)
    content: Any = [{"type": "text", "text": text}] if as_parts else text
    return {"role": role, "content": content}


def window_before(messages: list[Message], turn: int) -> list[int]:
    """The few earlier messages that can bear on a turn's edges: the system's, the last question, the last exchange."""
    question = turn - 1
    while question >= 0 and messages[question]["role"] != "user":
        question -= 1
    exchange = turn
    while exchange > question + 1 and (exchange == turn or messages[exchange]["role"] != "assistant"):
        exchange -= 1
    system = [0] if exchange and messages[0]["role"] in ("system", "developer") else []
    return [*system, *[question] * (question >= 0), *range(exchange, turn)]
