"""The ids that a tokenizer's files mention outside its vocabulary, which must follow a token that moves."""

from collections.abc import Iterator, Mapping
from typing import Any

from .files import Json

Place = tuple[Any, Any]  # a list or an object, and the index or key of an id in it


def mentioned_ids(config: Json, settings: Json) -> set[int]:
    """`config` is tokenizer.json, and `settings` tokenizer_config.json."""
    return {holder[key] for holder, key in _places(config, settings)}


def renumber(config: Json, settings: Json, new_ids: Mapping[int, int]) -> None:
    """Change both files in place, but for the model. `new_ids` maps old ids to new ones."""
    for holder, key in _places(config, settings):
        holder[key] = new_ids.get(holder[key], holder[key])
    if listed := settings.get("added_tokens_decoder"):
        moved = {new_ids.get(int(old), int(old)): token for old, token in listed.items()}
        settings["added_tokens_decoder"] = {str(new): token for new, token in moved.items()}


def _places(config: Json, settings: Json) -> Iterator[Place]:
    yield from ((token, "id") for token in config.get("added_tokens") or ())
    if config.get("padding"):
        yield config["padding"], "pad_id"
    yield from _in_post_processor(config.get("post_processor") or {})
    for key, value in settings.items():
        if key.endswith("_token_id") and isinstance(value, list):
            yield from ((value, index) for index in range(len(value)))
        elif key.endswith("_token_id") and isinstance(value, int):
            yield settings, key


def _in_post_processor(step: Json) -> Iterator[Place]:
    for inner in step.get("processors", ()):
        yield from _in_post_processor(inner)
    yield from ((step[key], 1) for key in ("cls", "sep") if key in step)
    for special in step.get("special_tokens", {}).values():
        yield from ((special["ids"], index) for index in range(len(special["ids"])))
