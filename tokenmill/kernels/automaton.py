"""Split text by any pattern, given as the tables of a deterministic automaton. Time is linear in the text.

`_match_end` is the definition: it finds one match, going back to the last place where the pattern was content.
`_run` is a shortcut with no branch for a word, for as long as each match starts where the one before ends.
"""

from typing import NamedTuple

import numpy as np

from .chars import byte_at, previous_char
from .intrinsics import WINDOW, first_bit, in_ranges
from .jit import helper, inline, kernel
from .ragged import Array, Ragged

PARTIAL = 0  # the class of a byte that does not complete its character
EDGE = 1  # the class of what lies before and after the text
DEAD = 0  # the state from which nothing matches
GAP, MATCH = range(2)  # the two kinds of stretch that a text is made of
NO_MATCH = -1
CHECKPOINT_BITS = 4  # a long scan notes its state every 16 bytes
REREAD_BYTES = 8  # how much `_run` may read a second time


class Automaton(NamedTuple):
    """These tables run a pattern. A state goes by where its row starts, so that `state + class` indexes one."""

    char_rows: Array  # [row + byte] -> the row for the character's next byte, or 0 after its last
    char_classes: Array  # [row + byte] -> class
    starts: Array  # [class of the character before] -> state
    moves: Array  # [state + class] -> state
    accepts: Array  # [state + class] -> whether a match ends before this character
    run_moves: Array  # as `moves`, but where a match is complete, this character begins the next
    run_cuts: Array  # [state + class] -> whether that happened
    can_start: Array  # [byte] -> whether a match can start with it, after some other character
    first_bytes: Array  # rows of (lowest, highest) that cover those bytes
    looks_behind: bool
    leaves_no_gaps: bool  # every character of any text is in a match


def split_matches(texts: Ragged, automaton: Automaton, cuts: Array) -> tuple[Ragged, Array, Array]:
    """Return the pieces of all texts, the index of each text's first piece, and which pieces are gaps.

    `cuts[a, b]` says whether to cut between a stretch of kind a and the next, of kind b. With every cut,
    [0-9] on ["a12", "b"] -> ["a", "1", "2", "b"], [0, 3, 4], [True, False, False, True]
    """
    size = len(texts.values)
    bounds = np.empty(size + 2, np.int64)
    firsts = np.empty(len(texts) + 1, np.int64)
    is_gap = np.zeros(size + 1, np.bool_)
    visited = new_visited(automaton, size)
    matches_words = automaton.can_start[ord("e")]  # if not, searching for the few matches is faster than running
    may_run = bool(matches_words and cuts.all())
    find_matches(texts.values, texts.offsets, automaton, cuts, may_run, visited, bounds, firsts, is_gap)
    count = firsts[-1]
    return Ragged(texts.values, bounds[: count + 1]), firsts, is_gap[:count]


def new_visited(automaton: Automaton, text_bytes: int) -> Array:
    """Allocate a bit for each state at each checkpoint of a text."""
    states = len(automaton.moves) // len(automaton.starts)
    return np.zeros(((text_bytes >> CHECKPOINT_BITS) + 1, states // 8 + 1), np.uint8)


@inline
def _read_class(automaton: Automaton, text: Array, at: int) -> tuple[np.uint64, int]:
    """Return the class of the character at `at`, and where the next one starts."""
    entry = np.uint64(byte_at(text, at))
    while automaton.char_rows[entry]:
        at += 1
        entry = np.uint64(automaton.char_rows[entry]) + np.uint64(byte_at(text, at))
    return np.uint64(automaton.char_classes[entry]), at + 1


@inline
def _start_state(automaton: Automaton, text: Array, start: int, at: int) -> np.uint64:
    if not automaton.looks_behind or at == start:
        return np.uint64(automaton.starts[EDGE])
    reads_utf8 = len(automaton.char_rows) > 256
    before = previous_char(text, at) if reads_utf8 else at - 1
    return np.uint64(automaton.starts[_read_class(automaton, text, before)[0]])


@inline
def _match_end(automaton: Automaton, text: Array, at: int, end: int, state: np.uint64, visited: Array) -> int:
    """Return the end of the match that starts at `at`, or NO_MATCH.

    Scans that read far ahead in vain, as `a*b|a` does on "aaaa...", would take quadratic time. So a long one notes
    its state at each checkpoint. If an earlier scan was there in the same state, no match lies beyond.
    """
    stop = NO_MATCH
    checkpoint = (at >> CHECKPOINT_BITS) + 1
    while at < end:
        if at >> CHECKPOINT_BITS > checkpoint:
            checkpoint = at >> CHECKPOINT_BITS
            number = np.int64(state) // len(automaton.starts)
            if visited[checkpoint, number >> 3] >> (number & 7) & 1:
                return stop
            visited[checkpoint, number >> 3] |= 1 << (number & 7)
        char_class, after = _read_class(automaton, text, at)
        if automaton.accepts[state + char_class]:
            stop = at
        state = np.uint64(automaton.moves[state + char_class])
        if state == DEAD:
            return stop
        at = after
    return end if automaton.accepts[state + np.uint64(EDGE)] else stop


@helper
def _run(automaton: Automaton, text: Array, end: int, state: np.uint64, bounds: Array, count: int) -> tuple[int, int]:
    """Add the ends of matches from `bounds[count]` on, until one needs care. Returns the count and how far it read."""
    char_start = bounds[count]
    row = np.uint64(0)
    for at in range(char_start, end):
        entry = row + np.uint64(byte_at(text, at))
        row = np.uint64(automaton.char_rows[entry])
        move = state + np.uint64(automaton.char_classes[entry])
        bounds[np.uint64(count + 1)] = char_start
        count += automaton.run_cuts[move]
        char_start = char_start if row else at + 1
        state = np.uint64(automaton.run_moves[move])
        if state == DEAD:
            return count, at
    bounds[count + 1] = end
    return count + automaton.accepts[state + np.uint64(EDGE)], end


@inline
def _next_candidate(automaton: Automaton, text: Array, at: int) -> int:
    """Return the first place from `at` on where a match might start, in whichever row."""
    while at < len(text) and not automaton.can_start[byte_at(text, at)]:
        at += 1
        if at + WINDOW <= len(text):
            at += first_bit(in_ranges(text, at, automaton.first_bytes))
    return at


@inline
def _cut(bounds: Array, count: int, at: int, wanted: bool) -> int:
    """End the open piece at `at`, unless that would leave it empty."""
    bounds[np.uint64(count + 1)] = at
    return count + (wanted and at > bounds[np.uint64(count)])


@kernel
def find_matches(
    text: Array,
    offsets: Array,
    automaton: Automaton,
    cuts: Array,
    may_run: bool,
    visited: Array,
    bounds: Array,
    firsts: Array,
    is_gap: Array,
) -> None:
    """Fill in the arrays that `split_matches` describes."""
    count = np.int64(0)
    bounds[0] = firsts[0] = 0
    candidate = -1
    run_reached = 0
    for row in range(len(offsets) - 1):
        start = at = gap_start = offsets[row]
        end = offsets[row + 1]
        # A later split mostly meets whole words in which nothing can match.
        if start < end <= candidate and not automaton.looks_behind:
            is_gap[np.uint64(count)] = True
            count += 1
            bounds[np.uint64(count)] = end
            firsts[row + 1] = count
            continue
        matched_to = NO_MATCH
        while at < end:
            if may_run and at == gap_start and at + REREAD_BYTES >= run_reached:
                count = _cut(bounds, count, at, True)
                state = _start_state(automaton, text, start, at)
                count, run_reached = _run(automaton, text, end, state, bounds, count)
                if bounds[count] > at:
                    at = gap_start = matched_to = bounds[count]
            if candidate < at:
                candidate = _next_candidate(automaton, text, at)
            if at > start or not automaton.looks_behind:
                at = candidate
            if at >= end:
                break
            stop = _match_end(automaton, text, at, end, _start_state(automaton, text, start, at), visited)
            if stop in (NO_MATCH, matched_to):  # the reference takes no empty match straight after a match
                at = _read_class(automaton, text, at)[1]
                continue
            if at > gap_start:
                count = _cut(bounds, count, gap_start, cuts[MATCH, GAP])
                is_gap[count] = True
            count = _cut(bounds, count, at, cuts[GAP if at > gap_start else MATCH, MATCH])
            at = gap_start = matched_to = stop
        if end > gap_start:
            count = _cut(bounds, count, gap_start, cuts[MATCH, GAP])
            is_gap[count] = True
        count = _cut(bounds, count, end, True)
        firsts[row + 1] = count
