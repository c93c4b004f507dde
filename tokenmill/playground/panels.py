"""One panel of the Compare tab: a text or a conversation, as a tokenizer cuts it."""

import json
from typing import Any

from ..arguments.checks import require
from ..conversations.encoding import encode_conversation
from ..errors import TokenmillError
from ..report.pieces import marked_pieces, pieces_of
from ..tokenizer.tokenizer import Tokenizer
from .limits import MAX_TEXT_CHARS
from .markup import html

_MESSAGES = 'write a list of messages, such as [{"role": "user", "content": "Hi"}, ...]'


def text_panel(tokenizer: Tokenizer, text: str, origin: str | None) -> str:
    """`origin` names the file that the tokenizer was trained on, if it is the visitor's."""
    shown = text[:MAX_TEXT_CHARS].encode(errors="replace")
    return html(
        "text_panel",
        pieces_of(tokenizer, shown.decode()),
        size=len(shown),
        vocab_size=tokenizer.vocab_size,
        origin=origin,
        cut=(MAX_TEXT_CHARS, len(text)) if len(text) > MAX_TEXT_CHARS else None,
    )


def conversation_panel(tokenizer: Tokenizer, typed: str) -> str:
    """As its chat template renders it, with the tokens that fine-tuning learns marked."""
    record = _parse(typed)
    ids, mask = encode_conversation(tokenizer, record["messages"], tools=record.get("tools"))
    return html("conversation_panel", marked_pieces(tokenizer, ids, mask), learned=sum(mask))


def _parse(typed: str) -> dict[str, Any]:
    """A list of messages, or a dataset's record that has one."""
    require(len(typed) <= MAX_TEXT_CHARS, f"A conversation may have at most {MAX_TEXT_CHARS:,} characters here.")
    try:
        value = json.loads(typed)
    except (ValueError, RecursionError) as error:
        raise TokenmillError(f"The conversation is not JSON ({error})", _MESSAGES) from None
    record = value if isinstance(value, dict) else {"messages": value}
    if not (record.get("messages") and isinstance(record["messages"], list)):
        raise TokenmillError("The conversation has no messages", _MESSAGES)
    return record
