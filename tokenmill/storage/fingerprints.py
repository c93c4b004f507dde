"""A spec says what a stage is asked to make, and its fingerprint is the key under which the result is stored."""

import hashlib
import json

import msgspec


class Spec(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Every field of a spec affects the result, so its key is the hash of all of them and none can be forgotten.

    A field at its default is left out of the key. A later release can add one, and stored results stay current.
    """


def fingerprint(value: object) -> str:
    """Return the SHA-256 of specs, dataclasses and whatever JSON can hold."""
    plain = msgspec.to_builtins(value)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()
