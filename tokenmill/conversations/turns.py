"""Where an assistant's turn starts and ends, in a template that has no generation marks.

A turn is what the model would write: from where the generation prompt stops, through the marker that ends the turn.
Both edges lie in gaps. What follows a probe's last piece is compared with what follows the same piece in the whole
text. Nothing before that piece is compared, so it does not matter what the template does to earlier turns.
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from ..corpus.conversations import Conversation
from .marks import Layout, Place, UncertainError
from .probes import CACHED_PROBES, Look, Prober, Tail, window_before
from .template import Program

TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]"  # a marker that the tokenizer may have no token for
LONGEST_MARKER = 100
LONGEST_CACHED = 2000
_WORD = re.compile(r"\w+")


def _cached(measure: Callable[..., int | None]) -> Callable[..., int | None]:
    """A long gap holds some of a record, and will not come again."""
    cached = functools.lru_cache(CACHED_PROBES)(measure)
    return lambda *gaps: (cached if sum(map(len, gaps)) < LONGEST_CACHED else measure)(*gaps)


class _Probes(NamedTuple):
    """Of the messages before a turn, and of those with the turn."""

    before: Callable[[Look], Tail | None]
    through: Callable[[Look], Tail | None]
    window: list[int] | None  # which messages they have; None for all up to the turn

    def gap_of(self, tail: Tail | None, layout: Layout) -> int | None:
        """The gap of the whole text that a probe's tail stands for."""
        if tail is None:
            return None
        window = self.window
        if tail.piece is None:
            return 0 if window is None or window[-1] < len(window) else None
        return layout.gap_after.get(tail.piece._replace(message=window[tail.piece.message]) if window else tail.piece)


class Turns:
    """For one template, with one set of variables. `markers` matches tokens such as <|im_end|>."""

    def __init__(self, program: Program, markers: re.Pattern[str], variables: bytes, has_tools: bool) -> None:
        self._markers = markers
        self._eos = program.eos_token
        self._prober = Prober(program, variables, has_tools)
        self._closing_length = _cached(self._measure_closing)
        self._header_length = _cached(self._measure_header)
        probe = self._prober.of_question
        self._after_question = probe("end")
        self._always_prompts = probe("before last answer").strip() == self._after_question.strip()
        first = markers.match(probe("prompt").lstrip())
        ends_both = first[0] if first and first[0] in probe("after earlier answer") else None
        self._enders = tuple(filter(None, (self._eos, ends_both)))  # the markers that are known to end a turn

    def edges(self, layout: Layout, conversation: Conversation, shapes: list[bytes], turn: int) -> tuple[Place, Place]:
        """`conversation` is marked, and gave `layout`. `shapes` has its messages hollow, or is empty."""
        messages = conversation.messages
        if shapes:
            window = window_before(messages, turn)
            earlier = tuple([shapes[place] for place in window])
            before = functools.partial(self._prober.of_shapes, earlier)
            through = functools.partial(self._prober.of_shapes, (*earlier, shapes[turn]))
            with contextlib.suppress(UncertainError):  # as where a template numbers its turns
                return self._edges(layout, turn, _Probes(before, through, [*window, turn]))
        before, through = (
            functools.partial(self._prober.of, msgspec.structs.replace(conversation, messages=messages[:stop]))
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
        """How much of the gap before a turn is header: as much as it shares with what precedes a plain answer."""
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
        """Where no probe helps, a turn may yet be followed at once by a marker that is known to end one."""
        gap = start[0] + layout.piece_counts[turn]
        skipped = start[1] if gap == start[0] else 0
        length = self._ender_length(layout.gaps[gap][skipped:]) if gap < len(layout.gaps) else 0
        return (gap, skipped + length) if length else None

    def _measure_closing(self, as_last: str, gap: str) -> int | None:
        """How much of the gap after a turn belongs to it, given what follows the turn where it is the last."""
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
        """Without what the template ends any conversation with, such as a second EOS or the next header."""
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
        """Of the marker that ends a turn, with any white space before it, if the text starts so."""
        stripped = text.lstrip()
        return next((len(text) - len(stripped) + len(each) for each in self._enders if stripped.startswith(each)), 0)

    def _shared(self, first: str, second: str) -> int:
        """The length of their common start, in whole words and markers."""
        length = len(os.path.commonprefix([first, second]))
        return min(self._around(text, length)[0] for text in (first, second))

    def _shared_end(self, first: str, second: str) -> int:
        length = len(os.path.commonprefix([first[::-1], second[::-1]]))
        return min(len(text) - self._around(text, len(text) - length)[1] for text in (first, second))

    def _around(self, text: str, at: int) -> tuple[int, int]:
        """The edges of the marker or word that a cut would go through."""
        for pattern in (self._markers, _WORD):
            for found in pattern.finditer(text, max(at - LONGEST_MARKER, 0), at + LONGEST_MARKER):
                if found.start() < at < found.end():
                    return found.span()
        return at, at
