"""Turn a pattern into the tables that `kernels.automaton` runs.

A state is an ordered list of NFA nodes, cut off after the first that is a match. That gives the match that a
backtracking engine finds first. A match is reported one character late, so looking ahead by one costs nothing.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ...kernels.automaton import DEAD, EDGE, PARTIAL, Automaton
from ...kernels.ragged import Array
from .classes import classify, symbol_tables, utf8_tables
from .nfa import MATCH, Nfa
from .syntax import Char, Look, Node, UnsupportedRegexError

MAX_STATES = 4096
MAX_CELLS = 1 << 21  # states times classes
MAX_SETS = 4096  # distinct characters and classes in a pattern
MAX_QUERIES = 200  # of those, the ones that the reference is asked about, which takes a tenth of a second each
MAX_WORK = 3_000_000  # NFA nodes visited, which is a few seconds
MAX_BYTE_RANGES = 8  # that the vector search for a match's first byte tests


class State(NamedTuple):
    nodes: tuple[int, ...]
    behind: int  # the class of the character before, or one that no lookbehind tells from it
    is_start: bool = False


def build_automaton(pattern: Node, *, on_symbols: bool) -> Automaton:
    """With `on_symbols`, it reads each byte as its byte-level symbol; otherwise it reads UTF-8."""
    builder = _Builder(Nfa(pattern))
    moves, accepts = builder.explore()
    width = builder.classes.width
    starts = np.array(builder.starts)
    run_moves, run_cuts = _run_tables(moves, accepts, starts, builder.states)
    char_rows, char_classes = (symbol_tables if on_symbols else utf8_tables)(builder.classes.of_code)
    inner_starts = starts[EDGE + 1 :]
    begins_match = ((moves[inner_starts] != DEAD) | accepts[inner_starts]).any(axis=0)  # by class
    can_start = begins_match[char_classes] if on_symbols else _lead_bytes(begins_match[builder.classes.of_code])
    return Automaton(
        char_rows=char_rows,
        char_classes=char_classes,
        starts=(starts * width).astype(np.uint32),
        moves=(moves * width).astype(np.uint32).ravel(),
        accepts=accepts.ravel(),
        run_moves=(run_moves * width).astype(np.uint32).ravel(),
        run_cuts=run_cuts.ravel(),
        can_start=can_start,
        first_bytes=_ranges(can_start),
        looks_behind=len(set(builder.starts)) > 1,
        leaves_no_gaps=_always_matches(moves, accepts, starts),
    )


class _Builder:
    def __init__(self, nfa: Nfa) -> None:
        self._nfa = nfa
        tests = dict.fromkeys(node.test for node in nfa.nodes if node.test)
        looks = [test for test in tests if isinstance(test, Look)]
        chars = list(filter(None, dict.fromkeys(test.char if isinstance(test, Look) else test for test in tests)))
        queries = sum(char.kind != "literal" or char.ignore_case for char in chars)
        if len(chars) > MAX_SETS or queries > MAX_QUERIES:
            raise UnsupportedRegexError("has too many different characters and classes")
        self.classes = classify(chars)
        self._behind = self._lookalikes([look for look in looks if look.side == "behind"])
        self._ahead: dict[int, set[int]] = defaultdict(set)
        for number, lookalike in enumerate(self._lookalikes([look for look in looks if look.side == "ahead"])):
            self._ahead[lookalike].add(number)
        self.states = [State((), EDGE)]  # DEAD
        self._numbers: dict[State, int] = {}
        self._work = 0
        self.starts = [self._number(State((nfa.start,), behind, is_start=True)) for behind in self._behind]

    def _holds(self, look: Look, behind: int, ahead: int) -> bool:
        seen = behind if look.side == "behind" else ahead
        return (seen in self.classes.members[look.char] if look.char else seen == EDGE) != look.negated

    def _lookalikes(self, looks: list[Look]) -> list[int]:
        """For each class, the first that gives all of `looks` the same answers."""
        firsts: dict[tuple[bool, ...], int] = {}
        numbers = [max(number, EDGE) for number in range(self.classes.width)]
        return [firsts.setdefault(tuple(self._holds(look, each, each) for look in looks), each) for each in numbers]

    def _number(self, state: State) -> int:
        if state not in self._numbers:
            if len(self.states) >= min(MAX_STATES, MAX_CELLS // self.classes.width):
                raise UnsupportedRegexError("needs too many states")
            self._numbers[state] = len(self.states)
            self.states.append(state)
        return self._numbers[state]

    def explore(self) -> tuple[Array, Array]:
        """By state and next class: the next state, and whether a match ends before that character."""
        rows = [self._row(state) for state in self.states]  # the list grows as new states are met
        return np.array([moves for moves, _ in rows]), np.array([accepts for _, accepts in rows])

    def _row(self, state: State) -> tuple[Array, Array]:
        moves = np.full(self.classes.width, DEAD)
        accepts = np.zeros(self.classes.width, np.bool_)
        for ahead, group in self._ahead.items():
            targets: dict[int, list[int]] = defaultdict(list)
            for node in self._nfa.reach(state.nodes, lambda look: self._holds(look, state.behind, ahead)):  # noqa: B023
                if node == MATCH:
                    accepts[list(group)] = True
                    break
                test, (target,) = self._nfa.nodes[node]
                assert isinstance(test, Char)
                passing = self.classes.members[test] & group
                for number in passing:
                    targets[number].append(target)
                self._work += 1 + len(passing) // 8
            if self._work > MAX_WORK:
                raise UnsupportedRegexError("needs too many states")
            for number, nodes in sorted(targets.items()):
                moves[number] = self._number(State(tuple(dict.fromkeys(nodes)), self._behind[number]))
        return moves, accepts


def _run_tables(moves: Array, accepts: Array, starts: Array, states: list[State]) -> tuple[Array, Array]:
    """Where a character ends one match and begins the next, one entry does both."""
    is_start = np.array([state.is_start for state in states])
    restarts = starts[[state.behind for state in states]]
    cuts = (moves == DEAD) & accepts & ~is_start[:, None]
    run_moves = np.where(cuts, moves[restarts], moves)
    run_moves[:, PARTIAL] = np.arange(len(states))
    cuts[:, PARTIAL] = False
    return run_moves, cuts


def _always_matches(moves: Array, accepts: Array, starts: Array) -> bool:
    """Whether a match of one character or more starts at every character of every text."""
    unmatched = set(moves[starts, EDGE + 1 :].ravel().tolist())  # the states that a scan can be in with no match yet
    waiting = list(unmatched)
    while waiting:
        state = waiting.pop()
        reached = set(moves[state, EDGE:][~accepts[state, EDGE:]].tolist())
        waiting += reached - unmatched
        unmatched |= reached
    return DEAD not in unmatched and not accepts[starts].any()


def _lead_bytes(chosen: Array) -> Array:
    """Which bytes begin the UTF-8 of a chosen code point."""
    codes = np.flatnonzero(chosen)
    sizes = [codes < 0x80, codes < 0x800, codes < 0x10000]
    is_lead = np.zeros(256, np.bool_)
    is_lead[np.select(sizes, [codes, 0xC0 | codes >> 6, 0xE0 | codes >> 12], 0xF0 | codes >> 18)] = True
    return is_lead


def _ranges(chosen: Array) -> Array:
    """A few rows of (lowest, highest) that cover the chosen bytes, made by closing the narrowest gaps."""
    ranges = (np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2) - [0, 1]).tolist()
    while len(ranges) > MAX_BYTE_RANGES:
        # A gap above ASCII goes first, as its bytes are rarer.
        _, _, row = min((ranges[i][1] < 0x80, ranges[i + 1][0] - ranges[i][1], i) for i in range(len(ranges) - 1))
        ranges[row : row + 2] = [[ranges[row][0], ranges[row + 1][1]]]
    return np.array(ranges, np.int64).reshape(-1, 2)
