"""Compile a regex into the tables that `kernels.automaton` runs, so that a new pattern needs no new machine code.

Characters are sorted into classes by asking the reference about each of the pattern's sets, since Python, the
reference's regex engine and Rust each follow their own version of Unicode.

A state is an ordered list of NFA nodes, cut off after the first that is a match. That gives the match that a
backtracking engine finds first. A match is reported one character late, so looking ahead by one costs nothing.
"""

import contextlib
import functools
import hashlib
import io
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import numpy as np
import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

from ..kernels.automaton import DEAD, EDGE, PARTIAL, Automaton
from ..kernels.chars import DIGIT, char_classes
from ..kernels.jit import cache_folder
from ..kernels.ragged import Array
from ..storage.store import Store, unique_name
from .files import SYMBOLS, NotNativeError
from .reference import library_errors
from .regex_syntax import Char, Choice, Look, Node, Repeat, Sequence, literal, parse

CODE_POINTS = 0x110000
TAIL_BYTES = 64  # the values that a byte of UTF-8 can have after the first
MAX_NODES = 100_000
MAX_STATES = 4096
MAX_CELLS = 1 << 21  # states times classes
MAX_SETS = 4096  # distinct characters and classes in a pattern
MAX_QUERIES = 200  # of those, the ones that the reference is asked about, which takes a tenth of a second each
MAX_WORK = 3_000_000  # NFA nodes visited, which is a few seconds
MAX_BYTE_RANGES = 8  # that the vector search for a match's first byte tests
MATCH = 0  # the node at which the pattern has matched


class Pattern(msgspec.Struct, frozen=True):
    """A split or a replacement looks for this. A digit or a punctuation mark is as the reference defines it."""

    kind: Literal["regex", "string", "digit", "punctuation"]
    text: str = ""
    on_symbols: bool = False  # it comes after ByteLevel, and so sees each byte as its printable symbol

    def tree(self) -> Node:
        if self.kind == "regex":
            return parse(self.text)
        return literal(self.text) if self.kind == "string" else Char("", self.kind)


@functools.lru_cache(maxsize=64)
def automaton_of(pattern: Pattern) -> Automaton:
    """Return a pattern's tables, or raise `NotNativeError`. They take a second, and are kept beside the kernels."""
    digest = hashlib.sha256(msgspec.json.encode([pattern, tokenizers.__version__]))
    for source in sorted(Path(__file__).parent.glob("regex_*.py")):
        digest.update(source.read_bytes())
    name = f"pattern-{digest.hexdigest()[:32]}.npz"
    if folder := cache_folder():
        with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            stored = np.load(io.BytesIO(Store(Path(folder)).read_bytes(name)), allow_pickle=False)
            return Automaton(
                *(each if each.ndim else each.item() for each in map(stored.__getitem__, Automaton._fields))
            )
    try:
        automaton = build_automaton(pattern.tree(), on_symbols=pattern.on_symbols)
    except RecursionError:
        raise NotNativeError("has groups that are nested too deeply") from None
    if folder:  # a full disk only costs the next run a second
        with contextlib.suppress(OSError), Store(Path(folder)).writing(name, partial_suffix=unique_name()) as file:
            np.savez(file, **automaton._asdict())
    return automaton


def build_automaton(pattern: Node, *, on_symbols: bool) -> Automaton:
    """Compile a pattern. With `on_symbols`, it reads each byte as its byte-level symbol, and else UTF-8."""
    builder = _Builder(Nfa(pattern))
    moves, accepts = builder.explore()
    width = builder.width
    starts = np.array(builder.starts)
    run_moves, run_cuts = _run_tables(moves, accepts, starts, builder.states)
    by_symbol = np.zeros(256, np.uint32), builder.of_code[list(map(ord, SYMBOLS))]
    char_rows, char_classes = by_symbol if on_symbols else utf8_tables(builder.of_code)
    inner_starts = starts[EDGE + 1 :]
    begins_match = ((moves[inner_starts] != DEAD) | accepts[inner_starts]).any(axis=0)  # by class
    can_start = begins_match[char_classes] if on_symbols else _lead_bytes(begins_match[builder.of_code])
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


def classify(chars: list[Char]) -> tuple[Array, dict[Char, frozenset[int]]]:
    """Return the class of each code point, and the classes that each of these sets is made of."""
    edges = [_edges(char) for char in chars]
    starts = np.unique(np.concatenate([[0], *edges]))  # of the ranges within which no set changes
    inside = np.array([own.searchsorted(starts, "right") % 2 for own in edges], np.bool_).reshape(-1, len(starts))
    signatures, range_classes = np.unique(inside, axis=1, return_inverse=True)
    first = EDGE + 1
    of_code = np.repeat(range_classes.ravel() + first, np.diff(starts, append=CODE_POINTS)).astype(np.uint16)
    members = [frozenset((np.flatnonzero(row) + first).tolist()) for row in signatures]
    return of_code, dict(zip(chars, members, strict=True))


def utf8_tables(of_code: Array) -> tuple[Array, Array]:
    """Return a trie over the bytes of a character, with equal rows shared: `Automaton.char_rows` and `char_classes`."""
    rows = [np.zeros(256, np.int64)]  # an entry is `row << 16 | class`
    rows[0][:0x80] = of_code[:0x80]
    entries = np.pad(of_code.astype(np.int64), (0, 5 * TAIL_BYTES**3 - CODE_POINTS))
    for lead, lead_count in ((0xC0, 32), (0xE0, 16), (0xF0, 5)):  # each round takes one more byte off the end
        distinct: dict[bytes, int] = {}
        numbers = [distinct.setdefault(row.tobytes(), len(distinct)) for row in entries.reshape(-1, TAIL_BYTES)]
        entries = (sum(map(len, rows)) + np.array(numbers) * TAIL_BYTES - 0x80) << 16 | PARTIAL
        rows.append(np.frombuffer(b"".join(distinct), np.int64))
        rows[0][lead : lead + lead_count] = entries[:lead_count]
    table = np.concatenate(rows)
    return (table >> 16).astype(np.uint32), table.astype(np.uint16)


@functools.cache
def long_foldings() -> frozenset[str]:
    """Return the letters that one character stands for when case is ignored, such as "ss" for "ß"."""
    return frozenset(folded for char in _all_chars()[:0x10000] if len(folded := char.casefold()) > 1)


@functools.cache
def _all_chars() -> str:
    codes = np.arange(CODE_POINTS, dtype="<u4")
    return codes[(codes < 0xD800) | (codes > 0xDFFF)].tobytes().decode("utf-32-le")


@functools.lru_cache(maxsize=1024)
def _edges(char: Char) -> Array:
    """Return the code points at which membership flips: [a-cx] -> [97, 100, 120, 121]."""
    if char.kind == "literal" and not char.ignore_case:
        return np.array([ord(char.source), ord(char.source) + 1])
    if char.kind == "digit":
        inside = char_classes()[:CODE_POINTS] & DIGIT != 0
    else:
        inside = np.ones(CODE_POINTS, np.bool_)
        inside[np.frombuffer(_chars_outside(char).encode("utf-32-le"), "<u4")] = False
    return np.flatnonzero(np.diff(inside, prepend=False))


def _chars_outside(char: Char) -> str:
    if char.kind == "punctuation":
        return "".join(piece for piece, _ in pre_tokenizers.Punctuation("removed").pre_tokenize_str(_all_chars()))
    source = rf"\x{{{ord(char.source):x}}}" if char.kind == "literal" else char.source
    source = f"(?i:{source})" if char.ignore_case else source
    with library_errors(f"has {char.source!r}, which cannot be read alone", "", NotNativeError):
        if char.ignore_case:
            remove_whole = normalizers.Replace(Regex(rf"\A{source}\z"), "").normalize_str
            if not all(map(remove_whole, long_foldings())):
                raise NotNativeError(f"ignores case in {char.source!r}, which can then match two letters")
        return str(normalizers.Replace(Regex(f"{source}+"), "").normalize_str(_all_chars()))


class Nfa:
    """This automaton is nondeterministic, and its choices are in a backtracking engine's order."""

    def __init__(self, pattern: Node) -> None:
        # Each node has a test, or None for a plain fork; and its targets, the preferred one first.
        self.nodes: list[tuple[Char | Look | None, list[int]]] = [(None, [])]
        self.start = self._add(pattern, MATCH)
        self._refuse_long_foldings()

    def reach(self, nodes: tuple[int, ...], holds: Callable[[Look], bool]) -> Iterator[int]:
        """Return the nodes that read a character, and MATCH, that `nodes` lead to without reading, best first."""
        seen = set()
        waiting = list(reversed(nodes))
        while waiting:
            node = waiting.pop()
            if node in seen:
                continue
            seen.add(node)
            test, targets = self.nodes[node]
            if node == MATCH or isinstance(test, Char):
                yield node
            elif test is None or holds(test):
                waiting += reversed(targets)

    def _new(self, test: Char | Look | None, targets: list[int]) -> int:
        if len(self.nodes) >= MAX_NODES:
            raise NotNativeError("needs too many states")
        self.nodes.append((test, targets))
        return len(self.nodes) - 1

    def _add(self, pattern: Node, then: int) -> int:
        """Add nodes that match `pattern` and go on to node `then`. Returns the first."""
        match pattern:
            case Sequence(parts):
                for part in reversed(parts):
                    then = self._add(part, then)
                return then
            case Choice(options):
                return self._new(None, [self._add(option, then) for option in options])
            case Repeat():
                return self._add_repeat(pattern, then)
        return self._new(pattern, [then])

    def _add_repeat(self, repeat: Repeat, then: int) -> int:
        def ordered(again: int) -> list[int]:
            return [again, then] if repeat.greedy else [then, again]

        first = then
        if repeat.most is None:
            first = self._new(None, [])
            self.nodes[first][1].extend(ordered(self._add(repeat.body, first)))
        else:
            for _ in range(repeat.most - repeat.least):
                first = self._new(None, ordered(self._add(repeat.body, first)))
        for _ in range(repeat.least):
            first = self._add(repeat.body, first)
        return first

    def _refuse_long_foldings(self) -> None:
        """Refuse letters that fold into one character: to the reference, `(?i:ss)` matches "ß"."""
        letters = {
            number: test.source.casefold()
            for number, (test, _) in enumerate(self.nodes)
            if isinstance(test, Char) and test.kind == "literal" and test.ignore_case
        }
        pairs = {folded[:2] for folded in long_foldings()} if letters else set()
        for number, letter in letters.items():
            for following in self.reach(tuple(self.nodes[number][1]), lambda look: True):
                pair = letter + letters.get(following, "")
                if pair in pairs:
                    raise NotNativeError(f"ignores case in {pair!r}, which one character can then match")


class State(NamedTuple):
    nodes: tuple[int, ...]
    behind: int  # the class of the character before, or one that no lookbehind tells from it
    is_start: bool = False


class _Builder:
    """This finds the deterministic states of an NFA, and the moves between them."""

    def __init__(self, nfa: Nfa) -> None:
        self._nfa = nfa
        tests = dict.fromkeys(test for test, _ in nfa.nodes if test)
        looks = [test for test in tests if isinstance(test, Look)]
        chars = list(filter(None, dict.fromkeys(test.char if isinstance(test, Look) else test for test in tests)))
        queries = sum(char.kind != "literal" or char.ignore_case for char in chars)
        if len(chars) > MAX_SETS or queries > MAX_QUERIES:
            raise NotNativeError("has too many different characters and classes")
        self.of_code, self._members = classify(chars)
        self.width = int(self.of_code.max()) + 1  # the number of classes, PARTIAL and EDGE included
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
        return (seen in self._members[look.char] if look.char else seen == EDGE) != look.negated

    def _lookalikes(self, looks: list[Look]) -> list[int]:
        """Return for each class the first that gives all of `looks` the same answers."""
        firsts: dict[tuple[bool, ...], int] = {}
        numbers = [max(number, EDGE) for number in range(self.width)]
        return [firsts.setdefault(tuple(self._holds(look, each, each) for look in looks), each) for each in numbers]

    def _number(self, state: State) -> int:
        if state not in self._numbers:
            if len(self.states) >= min(MAX_STATES, MAX_CELLS // self.width):
                raise NotNativeError("needs too many states")
            self._numbers[state] = len(self.states)
            self.states.append(state)
        return self._numbers[state]

    def explore(self) -> tuple[Array, Array]:
        """Return by state and next class the next state, and whether a match ends before that character."""
        rows = [self._row(state) for state in self.states]  # the list grows as new states are met
        return np.array([moves for moves, _ in rows]), np.array([accepts for _, accepts in rows])

    def _row(self, state: State) -> tuple[Array, Array]:
        moves = np.full(self.width, DEAD)
        accepts = np.zeros(self.width, np.bool_)
        for ahead, group in self._ahead.items():
            targets: dict[int, list[int]] = defaultdict(list)
            for node in self._nfa.reach(state.nodes, lambda look: self._holds(look, state.behind, ahead)):  # noqa: B023
                if node == MATCH:
                    accepts[list(group)] = True
                    break
                test, (target,) = self._nfa.nodes[node]
                assert isinstance(test, Char)
                passing = self._members[test] & group
                for number in passing:
                    targets[number].append(target)
                self._work += 1 + len(passing) // 8
            if self._work > MAX_WORK:
                raise NotNativeError("needs too many states")
            for number, nodes in sorted(targets.items()):
                moves[number] = self._number(State(tuple(dict.fromkeys(nodes)), self._behind[number]))
        return moves, accepts


def _run_tables(moves: Array, accepts: Array, starts: Array, states: list[State]) -> tuple[Array, Array]:
    """Return tables in which one entry both ends a match and begins the next, where a character does."""
    is_start = np.array([state.is_start for state in states])
    restarts = starts[[state.behind for state in states]]
    cuts = (moves == DEAD) & accepts & ~is_start[:, None]
    run_moves = np.where(cuts, moves[restarts], moves)
    run_moves[:, PARTIAL] = np.arange(len(states))
    cuts[:, PARTIAL] = False
    return run_moves, cuts


def _always_matches(moves: Array, accepts: Array, starts: Array) -> bool:
    """Return whether a match of one character or more starts at every character of every text."""
    unmatched = set(moves[starts, EDGE + 1 :].ravel().tolist())  # the states that a scan can be in with no match yet
    waiting = list(unmatched)
    while waiting:
        state = waiting.pop()
        reached = set(moves[state, EDGE:][~accepts[state, EDGE:]].tolist())
        waiting += reached - unmatched
        unmatched |= reached
    return DEAD not in unmatched and not accepts[starts].any()


def _lead_bytes(chosen: Array) -> Array:
    """Return which bytes begin the UTF-8 of a chosen code point."""
    codes = np.flatnonzero(chosen)
    sizes = [codes < 0x80, codes < 0x800, codes < 0x10000]
    is_lead = np.zeros(256, np.bool_)
    is_lead[np.select(sizes, [codes, 0xC0 | codes >> 6, 0xE0 | codes >> 12], 0xF0 | codes >> 18)] = True
    return is_lead


def _ranges(chosen: Array) -> Array:
    """Return a few rows of (lowest, highest) that cover the chosen bytes, made by closing the narrowest gaps."""
    ranges = (np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2) - [0, 1]).tolist()
    while len(ranges) > MAX_BYTE_RANGES:
        # A gap above ASCII goes first, as its bytes are rarer.
        _, _, row = min((ranges[i][1] < 0x80, ranges[i + 1][0] - ranges[i][1], i) for i in range(len(ranges) - 1))
        ranges[row : row + 2] = [[ranges[row][0], ranges[row + 1][1]]]
    return np.array(ranges, np.int64).reshape(-1, 2)
