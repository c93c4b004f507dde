"""A pattern as a nondeterministic automaton whose choices are ordered, as a backtracking engine tries them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from .classes import long_foldings
from .syntax import Char, Choice, Look, Node, Repeat, Sequence, UnsupportedRegexError

MAX_NODES = 100_000
MATCH = 0  # the node at which the pattern has matched


class NfaNode(NamedTuple):
    test: Char | Look | None  # None for a plain fork
    targets: list[int]  # the preferred one first


class Nfa:
    def __init__(self, pattern: Node) -> None:
        self.nodes = [NfaNode(None, [])]
        self.start = self._add(pattern, MATCH)
        self._refuse_long_foldings()

    def reach(self, nodes: tuple[int, ...], holds: Callable[[Look], bool]) -> Iterator[int]:
        """The nodes that read a character, and MATCH, that `nodes` lead to without reading; the preferred first."""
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
            raise UnsupportedRegexError("needs too many states")
        self.nodes.append(NfaNode(test, targets))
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
            self.nodes[first].targets.extend(ordered(self._add(repeat.body, first)))
        else:
            for _ in range(repeat.most - repeat.least):
                first = self._new(None, ordered(self._add(repeat.body, first)))
        for _ in range(repeat.least):
            first = self._add(repeat.body, first)
        return first

    def _refuse_long_foldings(self) -> None:
        """To the reference, `(?i:ss)` matches the one character "ß"."""
        letters = {
            number: test.source.casefold()
            for number, (test, _) in enumerate(self.nodes)
            if isinstance(test, Char) and test.kind == "literal" and test.ignore_case
        }
        pairs = {folded[:2] for folded in long_foldings()} if letters else set()
        for number, letter in letters.items():
            for following in self.reach(tuple(self.nodes[number].targets), lambda look: True):
                pair = letter + letters.get(following, "")
                if pair in pairs:
                    raise UnsupportedRegexError(f"ignores case in {pair!r}, which one character can then match")
