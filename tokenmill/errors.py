"""`TokenmillError` is the only error that users should see. The functions word messages and make text safe to show."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

# C0 and C1 controls but for the newline, line separators, direction overrides, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Setting:
    """This is a remedy that lies in an argument.

    The scripts word it as a flag, and the playground as one of its controls.
    """

    argument: str
    value: str = ""  # to suggest, if there is one
    clause: str = ""  # ends the scripts' sentence: "if the cells are cut wrongly"

    def __str__(self) -> str:
        return " ".join(filter(None, (f"pass --{self.argument}", self.value, self.clause)))


# A str is something to do that needs no argument, such as "close the quote". A tuple holds alternatives.
Remedy = str | Setting | tuple["Remedy", ...]


class TokenmillError(Exception):
    """The arguments or the input are bad. The message says what is wrong, where, and what to do.

    An error that the playground can meet gives its remedies apart from the problem, if any of them is an argument.
    """

    def __init__(self, problem: str = "", *remedies: Remedy) -> None:
        self.problem = problem
        self.remedies = tuple(_alternatives(remedies))
        super().__init__(with_remedies(problem, self.remedies))


def _alternatives(remedy: Remedy) -> Iterator[str | Setting]:
    if isinstance(remedy, tuple):
        for each in remedy:
            yield from _alternatives(each)
    else:
        yield remedy


def with_remedies(problem: str, remedies: Iterable[Remedy]) -> str:
    """Return a whole message, such as: It is cut off. Mend it, or leave it out."""
    ways = ", or ".join(map(str, _alternatives(tuple(remedies))))
    return f"{problem}. {ways[0].upper()}{ways[1:]}." if ways else problem


def printable(text: str) -> str:
    r"""Spell out the characters that a terminal would act on: ESC becomes the four characters `\x1b`."""
    return _UNPRINTABLE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def counted(count: int, noun: str) -> str:
    """Return a number with its noun, such as "1 document" or "1,024 documents"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
