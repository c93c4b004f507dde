"""Find where an assistant's turn starts and ends, and see that it ends with a token that the model can stop at.

A turn is what the template's `{% generation %}` marks cover. Without those, it is what the model would write: from
where the generation prompt stops, through the marker that ends the turn. Both edges lie in gaps.

A *probe* renders a conversation only up to some turn. What follows its last piece is compared with what follows the
same piece in the whole text. Nothing before that piece is compared, so a template may do anything to earlier turns.
"""

import contextlib
import functools
import os
import re
import shlex
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

import msgspec

from ..corpus.conversations import Conversation, Message
from ..errors import Setting, TokenmillError
from .marks import Layout, Piece, Place, UncertainError, any_of, marked, renumbered
from .template import SAMPLE_TOOL, Program, RefusedError

TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]"  # a marker that the tokenizer may have no token for
LONGEST_MARKER = 100
LONGEST_CACHED = 2000
_WORD = re.compile(r"\w+")
CACHED_PROBES = 1 << 12
_STAND_IN = 10**9  # as the number of a message that a probe adds
_ANSWER = Piece(_STAND_IN, 0, 0)
_QUESTION = Piece(_STAND_IN, 1, 0)

# What a probe looks at: the text's start; its end, without and with the generation prompt; what precedes an added
# answer, where that is the last message and where it is not; and what follows it there.
Look = Literal["start", "end", "prompt", "before last answer", "before earlier answer", "after earlier answer"]


class Tail(NamedTuple):
    """A tail is the gap that a probe looks at, and the piece before it, if there is one."""

    piece: Piece | None
    text: str


def _cached(measure: Callable[..., int | None]) -> Callable[..., int | None]:
    """Cache a measure of short gaps. A long gap holds some of a record, and will not come again."""
    cached = functools.lru_cache(CACHED_PROBES)(measure)
    return lambda *gaps: (cached if sum(map(len, gaps)) < LONGEST_CACHED else measure)(*gaps)


class _Probes(NamedTuple):
    """These probe the messages before a turn, and those with the turn."""

    before: Callable[[Look], Tail | None]
    through: Callable[[Look], Tail | None]
    window: list[int] | None  # which messages they have; None for all up to the turn

    def gap_of(self, tail: Tail | None, layout: Layout) -> int | None:
        """Return the gap of the whole text that a probe's tail stands for."""
        if tail is None:
            return None
        window = self.window
        if tail.piece is None:
            return 0 if window is None or window[-1] < len(window) else None
        return layout.gap_after.get(tail.piece._replace(message=window[tail.piece.message]) if window else tail.piece)


class Turns:
    """This finds the turns of one template, with one set of variables. `tokens` are the tokenizer's added tokens."""

    def __init__(
        self, program: Program, tokenizer_name: str, tokens: Collection[str], variables: bytes, has_tools: bool
    ) -> None:
        self._tokenizer_name = tokenizer_name
        self._program = program
        self._eos = program.eos_token
        self._tokens = tuple(token for token in {*tokens, self._eos or ""} if token.strip())
        self._markers = markers = re.compile(f"{any_of(self._tokens)}|{TAG}")  # such as <|im_end|>
        self._setting = Conversation([], [SAMPLE_TOOL] if has_tools else None, msgspec.json.decode(variables))
        self._of_shapes = functools.lru_cache(CACHED_PROBES)(self._probe_shapes)
        self._closing_length = _cached(self._measure_closing)
        self._header_length = _cached(self._measure_header)
        probe = self._of_question
        self._after_question = probe("end")
        self._always_prompts = probe("before last answer").strip() == self._after_question.strip()
        first = markers.match(probe("prompt").lstrip())
        ends_both = first[0] if first and first[0] in probe("after earlier answer") else None
        self._enders = tuple(filter(None, (self._eos, ends_both)))  # the markers that are known to end a turn
        last = markers.findall(self._after_question)[-1:] if not self._always_prompts else []
        opening = markers.findall(probe("start").removeprefix(program.bos_token or ""))
        headers = {*opening[:1], *opening[-1:]}.difference(last)
        self._stops_at_header = self._eos in headers and probe("after earlier answer").lstrip().startswith(
            self._eos or ""
        )
        self._openers = tuple(filter(None, {*headers, program.bos_token} - {self._eos, *last}))  # which start a turn
        self._stops = {self._eos, *last}

    def _of_question(self, look: Look) -> str:
        """Return the gap that a probe looks at, where there is nothing but a question."""
        tails = (self._of([_message("user", Piece(0, 0, 0), as_parts)], look) for as_parts in (False, True))
        return next((tail.text for tail in tails if tail and (tail.piece or look == "start")), "")

    def _probe_shapes(self, messages: tuple[bytes, ...], look: Look) -> Tail | None:
        """Probe messages that are given as `Marker.shape_of` gives them."""
        return self._of([msgspec.json.decode(renumbered(each, place)) for place, each in enumerate(messages)], look)

    def _of(self, messages: list[Message], look: Look) -> Tail | None:
        return self._probe(msgspec.structs.replace(self._setting, messages=messages), look)

    def _probe(self, conversation: Conversation, look: Look) -> Tail | None:
        """Probe a conversation whose messages are marked. Return None if the template refuses it."""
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
        gap = 0 if look == "start" else len(layout.pieces)
        if "answer" in look:
            if _ANSWER not in layout.gap_after:
                return None
            gap = layout.gap_after[_ANSWER] - look.startswith("before")
        piece = layout.pieces[gap - 1] if gap else None
        is_out_of_order = piece and piece.message == _STAND_IN and not look.startswith("after")
        return None if is_out_of_order else Tail(piece, layout.gaps[gap])

    def with_stop(self, gap: str, start: int, end: int, *, is_call: bool, ends_text: bool) -> tuple[int, str]:
        """Move the `end` of a turn's last stretch of a gap past its stop token, and before any of the next header.

        Also return the stop token to add to the text, where the template leaves the last turn open. Raise
        `TokenmillError` if an answer has none. A call may have none, since its own syntax says where it ends.
        """
        while (own := gap[start:end].rstrip()).endswith(self._openers):
            end = start + len(own) - max(len(each) for each in self._openers if own.endswith(each))
        if self._eos and own.endswith(self._eos):
            return end, ""
        has_token = own.endswith(self._tokens)
        at = end if has_token and not self._stops_at_header else len(gap) - len(gap[end:].lstrip())
        following = []
        while (marker := self._markers.match(gap, at)) and marker[0] not in self._openers:
            following.append(marker)
            at = marker.end()
        tokens = [marker for marker in following if marker[0] in self._tokens]
        stops = [marker for marker in tokens if marker[0] in self._stops and not own.endswith(marker[0])]
        if stops or (tokens and (self._stops_at_header or not (has_token or is_call))):
            return (stops or tokens)[0].end(), ""
        if is_call or (has_token and not self._stops_at_header):
            return end, ""
        usual = self._markers.match(self._of_question("after earlier answer").lstrip())
        if ends_text and not gap[end:].strip() and usual and usual[0] in self._tokens and usual[0] not in self._openers:
            return len(gap) + len(usual[0]), usual[0]
        missing = [each for each in self._markers.findall(gap[start:at]) if each not in self._tokens]
        if missing:
            lacking = {*missing, *self._markers.findall(self._of_question("prompt"))}.difference(self._tokens)
            words = ["--extend_tokenizer", self._tokenizer_name, "--special_tokens", *sorted(lacking)]
            raise TokenmillError(
                f"The chat template ends a turn with {missing[-1]}, which is not a token of {self._tokenizer_name}, so "
                f"the model would never learn to stop. Add it: tokenmill train {shlex.join(words)} --output_dir NEW"
            )
        raise TokenmillError(
            "The chat template ends an assistant's turn with no special token, so the model would never learn to stop",
            Setting("chat_template", clause="with one that does"),
            Setting("eos_token", clause="with the token that starts the next turn, if the model stops at that"),
        )

    def edges(self, layout: Layout, conversation: Conversation, shapes: list[bytes], turn: int) -> tuple[Place, Place]:
        """Return where a turn starts and ends. `conversation` is marked, and gave `layout`.

        `shapes` has its messages as `Marker.shape_of` gives them, or is empty if there are no marks.
        """
        messages = conversation.messages
        if shapes:
            window = _window_before(messages, turn)
            earlier = tuple([shapes[place] for place in window])
            before = functools.partial(self._of_shapes, earlier)
            through = functools.partial(self._of_shapes, (*earlier, shapes[turn]))
            with contextlib.suppress(UncertainError):  # as where a template numbers its turns
                return self._edges(layout, turn, _Probes(before, through, [*window, turn]))
        before, through = (
            functools.partial(self._probe, msgspec.structs.replace(conversation, messages=messages[:stop]))
            for stop in (turn, turn + 1)
        )
        return self._edges(layout, turn, _Probes(before, through, None))

    def _edges(self, layout: Layout, turn: int, probes: _Probes) -> tuple[Place, Place]:
        start = self._start(layout, probes)
        if start is None:
            raise UncertainError("its turn starts neither with the generation prompt nor as a plain answer does")
        end = self._end(layout, start, probes) or self._evident_end(layout, start, turn)
        if end is None:
            raise UncertainError("its turn ends in another way than it would as the last")
        inside = layout.pieces[start[0] : end[0]]
        if strangers := [piece.message for piece in inside if piece.message != turn]:
            raise UncertainError(f"the template puts a part of message {strangers[0] + 1} inside its turn")
        if sum(not piece.repeat for piece in inside) != layout.piece_counts[turn]:
            raise UncertainError("the template puts a part of it outside its turn")
        return start, end

    def _start(self, layout: Layout, probes: _Probes) -> Place | None:
        prompted = probes.before("prompt")
        unprompted = probes.before("end")
        gap = probes.gap_of(prompted, layout)
        if prompted and gap is not None and prompted != unprompted and layout.gaps[gap].startswith(prompted.text):
            return gap, len(prompted.text)
        # There is no generation prompt, or it holds more than a header.
        starts = []
        for answered in filter(None, (probes.before("before last answer"), probes.before("before earlier answer"))):
            if (gap := probes.gap_of(answered, layout)) is not None:
                ends = [tail.text if tail and tail.piece == answered.piece else "" for tail in (unprompted, prompted)]
                if (length := self._header_length(layout.gaps[gap], answered.text, *ends)) is not None:
                    starts.append((gap, length))
        return max(starts, default=None)

    def _measure_header(self, gap: str, before_answer: str, unprompted: str, prompt: str) -> int | None:
        """Return how much of the gap before a turn is header: all that it shares with what precedes a plain answer."""
        if prompt and gap.startswith(prompt) and before_answer.rstrip() == prompt.rstrip():
            return len(prompt)
        length = max(self._shared(gap, before_answer), self._shared(gap, prompt))
        certain = before_answer[: self._shared(before_answer, prompt)].rstrip() or before_answer.rstrip()
        if length >= len(certain):
            return length
        has_header = gap[self._shared(gap, unprompted) : length].strip()
        return length if has_header and self._is_only_markers(certain[length:]) else None  # such as <think></think>

    def _end(self, layout: Layout, start: Place, probes: _Probes) -> Place | None:
        tail = probes.through("end")
        gap = probes.gap_of(tail, layout)
        if tail is None or gap is None or gap < start[0]:
            return None
        text = layout.gaps[gap]
        skipped = start[1] if gap == start[0] else 0
        if not tail.text.startswith(text[:skipped]):
            return None
        length = self._closing_length(tail.text[skipped:], text[skipped:])
        return None if length is None else (gap, skipped + length)

    def _evident_end(self, layout: Layout, start: Place, turn: int) -> Place | None:
        """Return the end of a turn that is followed at once by a marker that is known to end one."""
        gap = start[0] + layout.piece_counts[turn]
        skipped = start[1] if gap == start[0] else 0
        length = self._ender_length(layout.gaps[gap][skipped:]) if gap < len(layout.gaps) else 0
        return (gap, skipped + length) if length else None

    def _measure_closing(self, as_last: str, gap: str) -> int | None:
        """Return how much of the gap after a turn belongs to it, given what follows the turn where it is the last."""
        closing = self._own_closing(as_last)
        length = self._shared(closing, gap)
        agreed = gap[:length].rstrip()
        rest = closing[length:].strip()
        if agreed.endswith(self._enders):
            return len(agreed)
        if rest and not self._markers.fullmatch(rest):  # the last turn may have another marker, but no other text
            return None
        if ender := self._ender_length(gap[length:]):
            return length + ender
        return len(agreed) or gap.rfind("\n", 0, length) + 1  # in plain text, a line's end may be all there is

    def _own_closing(self, as_last: str) -> str:
        """Return what follows a last turn, less what ends any conversation, such as a second EOS or the next header."""
        shared = len(as_last) - self._shared_end(as_last, self._after_question)
        marker = self._markers.match(as_last, len(as_last) - len(as_last[shared:].lstrip()))
        is_header = self._always_prompts and not (marker and as_last[marker.end() :].strip())
        if is_header:
            as_last = as_last[: len(as_last) - len(as_last[shared:].lstrip())]
        elif marker:
            as_last = as_last[: marker.end()]
        before, eos, after = as_last.rpartition(self._eos or "\0")
        return before + eos if eos and self._is_only_markers(after) else as_last

    def _is_only_markers(self, text: str) -> bool:
        return not self._markers.sub("", text).strip()

    def _ender_length(self, text: str) -> int:
        """Return the length of the marker that ends a turn, with any white space before it, if the text starts so."""
        stripped = text.lstrip()
        return next((len(text) - len(stripped) + len(each) for each in self._enders if stripped.startswith(each)), 0)

    def _shared(self, first: str, second: str) -> int:
        """Return the length of two texts' common start, in whole words and markers."""
        length = len(os.path.commonprefix([first, second]))
        return min(self._around(text, length)[0] for text in (first, second))

    def _shared_end(self, first: str, second: str) -> int:
        length = len(os.path.commonprefix([first[::-1], second[::-1]]))
        return min(len(text) - self._around(text, len(text) - length)[1] for text in (first, second))

    def _around(self, text: str, at: int) -> tuple[int, int]:
        """Return the edges of the marker or word that a cut would go through."""
        for pattern in (self._markers, _WORD):
            for found in pattern.finditer(text, max(at - LONGEST_MARKER, 0), at + LONGEST_MARKER):
                if found.start() < at < found.end():
                    return found.span()
        return at, at


def _message(role: str, piece: Piece, as_parts: bool) -> Message:
    text = marked("x", piece.message, piece.number)
    content: Any = [{"type": "text", "text": text}] if as_parts else text
    return {"role": role, "content": content}


def _window_before(messages: list[Message], turn: int) -> list[int]:
    """Return the messages that bear on a turn's edges: the system's, the last question and the last exchange."""
    question = turn - 1
    while question >= 0 and messages[question]["role"] != "user":
        question -= 1
    exchange = turn
    while exchange > question + 1 and (exchange == turn or messages[exchange]["role"] != "assistant"):
        exchange -= 1
    system = [0] if exchange and messages[0]["role"] in ("system", "developer") else []
    return [*system, *[question] * (question >= 0), *range(exchange, turn)]


def marked_edges(layout: Layout, turns: list[int], wanted: list[int]) -> list[Place]:
    """Return the edges of the `wanted` turns, among the assistant's `turns`, by the template's generation marks."""
    edges = layout.generation_edges
    blocks = list(zip(edges[::2], edges[1::2], strict=False))
    chosen: list[Place] = []
    for number, (start, end) in enumerate(blocks):
        owners = {piece.message for piece in layout.pieces[start[0] : end[0]]}
        if strangers := owners.difference(turns):
            raise UncertainError(f"the template's generation marks cover message {min(strangers) + 1}")
        if not owners and len(blocks) == len(turns):
            owners = {turns[number]}
        if not owners:  # it holds only the template's own text, and goes with the turn beside it
            first = layout.pieces[start[0] - 1].message if start[0] else 0
            last = layout.pieces[end[0]].message if end[0] < len(layout.pieces) else turns[-1]
            owners = {turn for turn in turns if first <= turn <= last}
        if owners.issubset(wanted):
            chosen += [start, end] * (start < end)
        elif not owners.isdisjoint(wanted):
            raise UncertainError("one of the template's generation blocks may belong to either of two turns")
    if not chosen:
        raise UncertainError("the template's generation marks cover nothing of it")
    return chosen
