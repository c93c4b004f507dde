"""The one error that users are meant to see, and the means to show their text safely."""

import re

# C0 and C1 controls but for the newline, line separators, direction overrides, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class TokenmillError(Exception):
    """Bad arguments or input. The message says what is wrong, where, and what to do."""


def printable(text: str) -> str:
    r"""Spell out the characters that a terminal would act on: ESC becomes the four characters `\x1b`."""
    return _UNPRINTABLE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)
