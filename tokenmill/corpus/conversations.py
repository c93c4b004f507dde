"""A conversation, from a record in any of the usual layouts to the one form that a batch's `text` holds.

That form is JSON, so that hashes, duplicates and limits treat a conversation as they do any document:

    {"from": "human", "value": "Hi"}, ...  ->  {"messages":[{"role":"user","content":"Hi"}, ...]}
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from ..kernels.ragged import Ragged
from .batch import Batch
from .builder import to_utf8
from .fields import UnreadableError, value_name
from .spec import EncodingErrors

Message = dict[str, Any]
TOOLS_FIELD = "tools"
VARIABLES_FIELD = "chat_template_kwargs"
OPTIONAL_FIELDS = (TOOLS_FIELD, VARIABLES_FIELD)  # beside the messages, under the names that trl reads
ROLES = frozenset(("system", "developer", "user", "assistant", "tool", "ipython"))
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "function_response": "tool",
    "observation": "tool",
}
_EXAMPLE = 'Write each message as {"role": "user", "content": "..."}'


class Conversation(msgspec.Struct, omit_defaults=True, gc=False):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = {}  # for the template, such as enable_thinking
    unlearned: list[int] = []  # assistant messages that are only context: those of a prompt, or with a weight of 0

    def learned(self) -> list[int]:
        """The places of the assistant messages that are not only context."""
        places = [place for place, message in enumerate(self.messages) if message["role"] == "assistant"]
        return [place for place in places if place not in self.unlearned] if self.unlearned else places


decode_conversation = msgspec.json.Decoder(Conversation).decode


def conversation_of(fields: Mapping[str, Any], tools: Any = None, variables: Any = None) -> Conversation | None:
    """`fields` has the messages, or the prompt and the completion, by name. None if they are null or blank.

    Raises `UnreadableError` for a bad record.
    """
    if all(map(_is_blank, fields.values())):
        return None
    if len(fields) == 1:
        ((name, value),) = fields.items()
        prompt = []
        messages = _messages(_parsed(value, name), name)
    else:
        prompt, completion = map(_prompt_or_completion, fields.items(), ("user", "assistant"))
        messages = prompt + completion
    conversation = Conversation(messages, _tools(tools), _variables(variables))
    for place, message in enumerate(messages):
        if (place < len(prompt) or message.get("weight") == 0) and message["role"] == "assistant":
            conversation.unlearned.append(place)
    if not conversation.learned():
        raise UnreadableError("the conversation has no assistant turn to learn", "Add one")
    return conversation


def stored_form(conversation: Conversation | None, errors: EncodingErrors) -> bytes:
    if conversation is None:
        return b""
    try:
        return _encode(conversation)
    except UnicodeEncodeError:
        plain = msgspec.to_builtins(conversation, enc_hook=_plain)
        return to_utf8(json.dumps(plain, ensure_ascii=False, separators=(",", ":")), errors)
    except (TypeError, RecursionError) as error:
        raise UnreadableError(f"the conversation holds what JSON cannot ({error})") from None


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(value_name(value))


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _parsed(value: Any, name: str) -> Any:
    """A table's cell often holds JSON as text."""
    if not isinstance(value, str):
        return value.tolist() if isinstance(value, np.ndarray) else value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        remedy = "Write it as JSON, not as Python prints it; for plain text, pass --text_column"
        raise UnreadableError(f'"{name}" is text that is not JSON', remedy) from None


def _prompt_or_completion(field: tuple[str, Any], role: str) -> list[Message]:
    name, value = field
    if _is_blank(value):
        raise UnreadableError(f'"{name}" is empty, so the conversation has no {role} turn', "Fill it")
    return [{"role": role, "content": value}] if isinstance(value, str) else _messages(_parsed(value, name), name)


def _messages(value: Any, name: str) -> list[Message]:
    is_columns = isinstance(value, Mapping) and all(isinstance(each, list) for each in value.values())
    if is_columns and len(set(map(len, value.values()))) == 1:  # as `datasets.Sequence` once stored messages
        value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    if not isinstance(value, list | tuple):
        raise UnreadableError(f'"{name}" is {value_name(value)}, not a list of messages', _EXAMPLE)
    messages = []
    for given in value:
        if type(given) is dict and len(given) == 2:
            role = given.get("role")
            content = given.get("content")
            if type(content) is str and type(role) is str and role in ROLES:
                messages.append({"role": role, "content": content})
                continue
        try:
            messages.append(_message(given))
        except UnreadableError as error:
            problem, *remedy = error.args
            raise UnreadableError(f'message {len(messages) + 1} of "{name}" {problem}', *remedy) from None
    return messages


def _message(given: Any) -> Message:
    """Nulls are left out, as transformers leaves them out."""
    if not isinstance(given, Mapping):
        raise UnreadableError(f"is {value_name(given)}, not an object", _EXAMPLE)
    rest = {key: value for key, value in given.items() if value is not None}
    named_role = rest.pop("role" if "role" in rest else "from", None)
    content = rest.pop("content" if "content" in rest else "value", None)
    if not isinstance(named_role, str):
        raise UnreadableError("has no role", _EXAMPLE)
    plain_role = named_role.strip().lower()
    role = _SHAREGPT_ROLES.get(plain_role, plain_role)
    if role not in ROLES:
        raise UnreadableError(f"has the unknown role {named_role[:40]!r}", "Make it system, user, assistant or tool")
    if plain_role == "function_call":
        calls = _parsed(content, "value")
        listed = calls if isinstance(calls, list) else [calls]
        rest["tool_calls"] = [{"type": "function", "function": call} for call in listed]
        content = ""
    if calls := _objects(rest.pop("tool_calls", None), "tool_calls"):
        rest["tool_calls"] = calls
    if content is not None:
        return {"role": role, "content": _content(content, role), **rest}
    if role != "assistant" or rest.keys().isdisjoint(("tool_calls", *REASONING_FIELDS)):
        raise UnreadableError("has no content", _EXAMPLE)
    return {"role": role, **rest}


def _content(content: Any, role: str) -> Any:
    """Text, or a list of parts that are text. A tool may answer with anything."""
    if isinstance(content, str) or role in ("tool", "ipython"):
        return content
    if not isinstance(content, list | tuple | np.ndarray):
        raise UnreadableError(f"has content that is {value_name(content)}, not text", _EXAMPLE)
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
        raise UnreadableError("has a part that is not text, such as an image", "Leave that part out")
    return list(content)


def _objects(value: Any, name: str) -> list[Any]:
    """A list of objects, either of which may be JSON as text."""
    listed = None if _is_blank(value) else _parsed(value, name)
    if listed is None:
        return []
    if isinstance(listed, list | tuple):
        objects = [_parsed(each, name) for each in listed]
        if all(isinstance(each, Mapping) for each in objects):
            return objects
    raise UnreadableError(f'has "{name}" that are not a list of objects')


def _tools(value: Any) -> list[Any] | None:
    try:
        return None if value is None else _objects(value, TOOLS_FIELD) or None
    except UnreadableError:
        raise UnreadableError(f'"{TOOLS_FIELD}" is not a list of objects, nor that as JSON') from None


def _variables(value: Any) -> dict[str, Any]:
    parsed = None if _is_blank(value) else _parsed(value, VARIABLES_FIELD)
    if parsed is None:
        return {}
    if not isinstance(parsed, Mapping):
        raise UnreadableError(f'"{VARIABLES_FIELD}" is {value_name(parsed)}, not an object')
    return {name: each for name, each in parsed.items() if each is not None}


def plain_text(messages: Sequence[Message]) -> str:
    """What was said, a message to a line, with no template. Tokenizers are trained and measured on this."""
    said = []
    for message in messages:
        reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), None)
        content = message.get("content")
        is_parts = isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content)
        said += [reasoning, *([part["text"] for part in content or ()] if is_parts else [content])]
        said += message.get("tool_calls", ())
    return "\n".join(each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in said if each)


def as_plain_text(batch: Batch) -> Batch:
    """A batch of conversations, with `plain_text` as each one's `text`."""
    texts = [plain_text(decode_conversation(stored).messages).encode() for stored in batch["text"].to_bytes()]
    return replace(batch, columns={**batch.columns, "text": Ragged.from_bytes(texts)})
