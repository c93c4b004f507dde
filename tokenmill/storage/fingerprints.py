"""A fingerprint of a spec and its inputs is the key under which a result is stored. Inputs can be compared too."""

import hashlib
import json
import re
from collections import defaultdict

import msgspec


class Spec(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Every field of a spec affects the result, so its key is the hash of all of them and none can be forgotten.

    A field at its default is left out of the key. A later release can add one, and stored results stay current.
    """


def fingerprint(value: object) -> str:
    """Return the SHA-256 of specs, dataclasses and whatever JSON can hold."""
    plain = msgspec.to_builtins(value)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


def present_names(recorded: dict[str, str], now: dict[str, str]) -> dict[str, str]:
    """Return the present name of each recorded file that is unchanged.

    Names start at the folder that all files share, so a new file elsewhere gives each old name more folders.
    """
    renamed: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for name, digest in now.items():
        if recorded.get(name) != digest:
            renamed[_base_name(name), digest].append(name)
    names = {}
    for name, digest in recorded.items():
        if now.get(name) == digest:
            names[name] = name
        elif candidates := renamed[_base_name(name), digest]:
            names[name] = candidates.pop(0)
    return names


def _base_name(name: str) -> str:
    """Return a name without its folders: "web: 2024/a.jsonl" -> "web: a.jsonl"."""
    return re.sub(r"^((?:[^/]*?: )?(?:held-out )?).*/", r"\1", name)


def changed_inputs(recorded: dict[str, str], now: dict[str, str]) -> list[str]:
    """Say what has become of each recorded file that is not as it was. The digests are "CONTENT/TIME/KIND"."""
    found = []
    for name in sorted(recorded.keys() - present_names(recorded, now).keys()):
        old, new = recorded[name].split("/"), now.get(name, "").split("/")
        if name not in now:
            found.append(f"{name} is no longer an input")
        elif old[0] != new[0]:
            found.append(f"{name} has changed")
        elif old[-1] != new[-1]:
            found.append(f"{name} was read as {old[-1]}, and is now read as {new[-1]}")
        else:  # the digest of a large file is of samples
            found.append(f"{name} has changed, to judge by its time")
    return found
