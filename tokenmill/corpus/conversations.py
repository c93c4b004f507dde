"""Turn a record in any of the usual layouts into one form of conversation, which is OpenAI's with parsed arguments.

A batch's `text` holds that form as JSON, so that limits and origins treat a conversation as they do any document:

    {"from": "human", "value": "Hi"}, ...  ->  {"messages":[{"role":"user","content":"Hi"}, ...]}
"""

import contextlib
import itertools
import json
import operator
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import msgspec
import numpy as np

from ..errors import Setting
from ..kernels.ragged import Ragged
from .batch import Batch
from .builder import to_utf8
from .fields import UnreadableError, value_name
from .source import EncodingErrors, Reading

Message = dict[str, Any]
ROLES = frozenset(("system", "developer", "user", "assistant", "tool", "ipython"))
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_SYSTEM_FIELDS = ("system", "system_prompt")
_MEDIA_FIELDS = ("images", "videos", "audios")
_LOSS_FLAGS = ("weight", "loss_weight", "loss_mask", "train", "training", "trainable")
_INLINE_REASONING = re.compile(r"\A\s*<think>.*?</think>\s*", re.DOTALL)
_LATER_ROLES = {"model": "assistant", "function": "tool", "tool_call": "assistant", "tool_response": "tool"}
_OTHER_ROLES = _LATER_ROLES | {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "function_response": "tool",
    "observation": "tool",
}
_EXAMPLE = 'Write each message as {"role": "user", "content": "..."}'


class _PlainMessage(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """Most messages have this form already, which msgspec checks many times faster than Python."""

    role: Literal["system", "user", "assistant"]
    content: str


class Conversation(msgspec.Struct, omit_defaults=True, gc=False):
    """A conversation holds all that a chat template is given, and says which answers are not learned."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = {}  # for the template, such as enable_thinking
    unlearned: list[int] = []  # assistant messages that are only context: those of a prompt, or with a weight of 0

    def learned(self) -> list[int]:
        """Return the places of the assistant messages that are not only context."""
        places = [place for place, message in enumerate(self.messages) if message["role"] == "assistant"]
        return [place for place in places if place not in self.unlearned] if self.unlearned else places


_PLAIN_MESSAGES = list[_PlainMessage]
decode_conversation = msgspec.json.Decoder(Conversation).decode


def optional_fields(reading: Reading) -> tuple[str, ...]:
    """Return the fields that belong to a conversation where its record has them, beside those that are named."""
    names = ["tools", "chat_template_kwargs"]
    if not reading.verbatim_messages:
        names += ["functions", "enable_thinking", *_SYSTEM_FIELDS, *_MEDIA_FIELDS]
        names += ["history"] * bool(reading.completion_column)
        names += ["instruction", "input", "context"] * bool(reading.prompt_column)
    left_out = {*reading.conversation_fields.values(), *reading.drop_fields}
    for aliases in (("tools", "functions"), _SYSTEM_FIELDS):
        left_out.update(aliases if aliases[0] in reading.drop_fields else ())
    return tuple(name for name in names if name not in left_out)


def conversation_of(fields: Mapping[str, Any], beside: Mapping[str, Any], reading: Reading) -> Conversation | None:
    """Return a record's conversation, or None if it is null or blank. Raise `UnreadableError` for a bad record.

    `fields` has the messages, or the prompt and the completion, by name. `beside` has its `optional_fields`.
    """
    if all(map(_is_blank, fields.values())):
        return None
    beside = {name: value for name, value in beside.items() if not _is_blank(value)}
    *asked, (name, value) = fields.items()
    conversation = Conversation(_opening(beside) if beside else [])
    messages = conversation.messages
    for prompt_name, prompt in asked:
        if isinstance(prompt, str):
            before, *after = (_text(beside, each) for each in ("instruction", "input", "context"))
            held = "" if prompt_name == "instruction" else prompt  # a finished prompt may have those in it already
            lines = [before * (before not in held), prompt, *(each for each in after if each not in held)]
            prompt = "\n".join(line for line in lines if line.strip())
        first = len(messages)
        messages += _messages(_as_turns(prompt, prompt_name, "user"), prompt_name, reading)
        conversation.unlearned += [at for at in range(first, len(messages)) if messages[at]["role"] == "assistant"]
    messages += _messages(_as_turns(value, name, "assistant") if asked else _parsed(value, name), name, reading)
    if beside:
        if len(messages) > 1 and messages[0]["role"] == "system" and messages[0] == messages[1]:  # it is stored twice
            del messages[0]
            conversation.unlearned = [place - 1 for place in conversation.unlearned]
        conversation.tools = _tools(beside, reading)
        conversation.variables = _variables(beside)
    if max(map(len, messages), default=0) > 2:
        flagged = [at for at, each in enumerate(messages) if each.get("weight") == 0 and each["role"] == "assistant"]
        conversation.unlearned = sorted({*conversation.unlearned, *flagged})
    if operator.countOf(map(operator.itemgetter("role"), messages), "assistant") == len(conversation.unlearned):
        raise UnreadableError("the conversation has no assistant turn to learn", "Add one")
    return conversation


def _opening(beside: Mapping[str, Any]) -> list[Message]:
    """Return the messages that other fields put first: a system prompt, and Alpaca's earlier exchanges."""
    for name in _MEDIA_FIELDS:
        if name in beside and (not hasattr(beside[name], "__len__") or len(beside[name])):
            raise UnreadableError(f'the record has "{name}", which are not text', _dropping(name))
    system = "\n".join(dict.fromkeys(_text(beside, name) for name in _SYSTEM_FIELDS if name in beside))
    messages = [{"role": "system", "content": system}] if system else []
    history = _parsed(beside.get("history", []), "history")
    for pair in history if isinstance(history, list | tuple) else [None]:
        if not isinstance(pair, list | tuple | np.ndarray) or [isinstance(each, str) for each in pair] != [True, True]:
            raise UnreadableError('"history" is not a list of [question, answer] pairs', _dropping("history"))
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return messages


def _text(beside: Mapping[str, Any], name: str) -> str:
    value = beside.get(name, "")
    if not isinstance(value, str) and type(value) is not int:
        raise UnreadableError(f'"{name}" is {value_name(value)}, not text', _dropping(name))
    return str(value)


def _dropping(name: str) -> Setting:
    return Setting("drop_fields", name, "to leave that out")


def stored_form(conversation: Conversation | None, errors: EncodingErrors) -> bytes:
    """Return the JSON that a batch holds for a conversation."""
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
    return not value or value.isspace() if isinstance(value, str) else value is None


def _parsed(value: Any, name: str) -> Any:
    """Return a value as lists and dicts. A table's cell often holds JSON as text."""
    if not isinstance(value, str):
        return value.tolist() if isinstance(value, np.ndarray) else value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        remedy = "Write it as JSON, not as Python prints it; for plain text, pass --text_column"
        raise UnreadableError(f'"{name}" is text that is not JSON', remedy) from None


def _as_turns(value: Any, name: str, role: str) -> Any:
    """Return a prompt or a completion, which may be text, one message or several, as a list of messages."""
    if _is_blank(value):
        raise UnreadableError(f'"{name}" is empty, so the conversation has no {role} turn', "Fill it")
    if isinstance(value, Mapping) and isinstance(value.get("role", value.get("from")), str):
        return [value]
    return [{"role": role, "content": value}] if isinstance(value, str) else _parsed(value, name)


def _messages(value: Any, name: str, reading: Reading) -> list[Message]:
    is_columns = isinstance(value, Mapping) and all(isinstance(each, list) for each in value.values())
    if is_columns and len(set(map(len, value.values()))) == 1:  # as `datasets.Sequence` once stored messages
        value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    if not isinstance(value, list | tuple):
        raise UnreadableError(f'"{name}" is {value_name(value)}, not a list of messages', _EXAMPLE)
    dropped = reading.drop_fields
    with contextlib.suppress(msgspec.ValidationError, UnicodeError):
        if not dropped:
            return msgspec.to_builtins(msgspec.convert(value, _PLAIN_MESSAGES))
    messages = []
    for given in value:
        try:
            messages.append(_message(given, reading))
        except UnreadableError as error:
            problem, *remedy = error.args
            raise UnreadableError(f'message {len(messages) + 1} of "{name}" {problem}', *remedy) from None
    return [message for message in messages if message["role"] not in dropped] if dropped else messages


def _message(given: Any, reading: Reading) -> Message:
    """Return one message with a known role and content. Nulls are left out, as transformers leaves them out."""
    if not isinstance(given, Mapping):
        raise UnreadableError(f"is {value_name(given)}, not an object", _EXAMPLE)
    rest = {key: value for key, value in given.items() if value is not None}
    named_role = rest.pop("role" if "role" in rest else "from", None)
    content = rest.pop("content" if "content" in rest else "value", None)
    if not isinstance(named_role, str):
        raise UnreadableError("has no role", _EXAMPLE)
    plain_role = named_role.strip().lower()
    role = _OTHER_ROLES.get(plain_role, plain_role)
    if role not in ROLES or (reading.verbatim_messages and plain_role in _LATER_ROLES):
        raise UnreadableError(f"has the unknown role {named_role[:40]!r}", "Make it system, user, assistant or tool")
    if plain_role in ("function_call", "tool_call"):
        calls = _parsed(content, "value")
        listed = calls if isinstance(calls, list) else [calls]
        rest["tool_calls"] = [{"type": "function", "function": call} for call in listed]
        content = ""
    if calls := _objects(rest.pop("tool_calls", None), "tool_calls"):
        rest["tool_calls"] = calls
    if not reading.verbatim_messages:
        for name in rest.keys() & {*reading.drop_fields} - {"tool_calls", *REASONING_FIELDS}:
            del rest[name]
        content = "" if content is None and given.get("function_call") else content
        content = _drop(_standardize(content, rest, role), rest, reading.drop_fields)
    if content is not None:
        return {"role": role, "content": _content(content, role), **rest}
    if role != "assistant" or rest.keys().isdisjoint(("tool_calls", *REASONING_FIELDS)):
        raise UnreadableError("has no content", _EXAMPLE)
    return {"role": role, **rest}


def _standardize(content: Any, rest: Message, role: str) -> Any:
    """Return a message's content, and give the `rest` of its fields their usual names and types, in place."""
    flags = [rest.pop(name) for name in _LOSS_FLAGS if name in rest]
    if any(isinstance(flag, list) for flag in flags):
        raise UnreadableError("has a loss flag that is a list", "Give it one flag for the whole message")
    if role == "assistant" and any(str(flag).lower() in ("0", "0.0", "false") for flag in flags):
        rest["weight"] = 0
    calls = rest.pop("tool_calls", [])
    if old_call := rest.pop("function_call", None):
        calls = calls or _objects([old_call], "function_call")
    content = rest.pop("refusal") if rest.get("refusal") and not content else content
    if isinstance(content, list | tuple | np.ndarray) and all(_part_text(part) is not None for part in content):
        texts = []
        for part in content:
            if part.get("type") in ("reasoning", "thinking"):
                rest["reasoning_content"] = str(rest.get("reasoning_content", "")) + _part_text(part)
            elif part.get("type") == "tool_call":
                calls = [*calls, *_objects([_part_text(part)], "tool_call")]
            else:
                texts.append(_part_text(part))
        if len(texts) > 1:
            content = [{"type": "text", "text": text} for text in texts]
        elif len(content) or role != "tool":
            content = "".join(texts)
    if calls:
        rest["tool_calls"] = list(map(_call, calls))
    for name, other in itertools.combinations(REASONING_FIELDS, 2):
        if name in rest and rest[name] in (rest.get(other), ""):
            del rest[other if rest[name] else name]
    is_silent = (
        content is None and role == "assistant" and not rest.keys().isdisjoint(("tool_calls", *REASONING_FIELDS))
    )
    return "" if is_silent else content


def _part_text(part: Any) -> Any:
    """Return the text of one part of a message's content, or None for anything else, such as an image."""
    kind = part.get("type") if isinstance(part, Mapping) else ""
    if kind in ("text", "input_text", "output_text", "refusal", "reasoning", "thinking", "tool_call"):
        return next((part[key] for key in ("text", "value", "content", kind) if isinstance(part.get(key), str)), None)
    return part["text"] if kind is None and len(part) == 1 and isinstance(part.get("text"), str) else None


def _call(given: Mapping[str, Any]) -> Message:
    """Return a tool call under "function", with its arguments parsed if they are a JSON object as text."""
    is_bare = "function" not in given
    call = {key: given[key] for key in given if not is_bare or key == "id"}
    function = {key: given[key] for key in given if key not in ("id", "type")} if is_bare else given["function"]
    function = _parsed(function, "function")
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise UnreadableError("has a tool call with no name", 'Write it as {"name": "...", "arguments": {...}}')
    function = dict(function)
    arguments = function["arguments"] if "arguments" in function else function.pop("parameters", None)
    parsed = {} if _is_blank(arguments) else arguments
    with contextlib.suppress(ValueError, RecursionError):
        while isinstance(parsed, str):  # some files have encoded them twice
            parsed = json.loads(parsed)
    function["arguments"] = parsed if isinstance(parsed, Mapping) else arguments
    return (call if "type" in call else {"type": "function", **call}) | {"function": function}


def _drop(content: Any, rest: Message, dropped: Collection[str]) -> Any:
    """Remove `dropped` calls and reasoning from the `rest` of a message, and return what is left of its content."""
    if any(name in dropped for name in REASONING_FIELDS):
        dropped = (*dropped, *REASONING_FIELDS)
        content = _INLINE_REASONING.sub("", content) if isinstance(content, str) else content
    if "content" in dropped and "tool_calls" in rest:
        content = ""
    for name in ("tool_calls", *REASONING_FIELDS):
        if name in dropped:
            rest.pop(name, None)
    for name in ("train_detail", "training_detail"):
        if rest.get(name):
            raise UnreadableError(f'has "{name}", but a turn is learned whole or not at all', _dropping(name))
    return content


def _content(content: Any, role: str) -> Any:
    """Return text, or a list of parts that are text. A tool may answer with anything."""
    if isinstance(content, str) or role in ("tool", "ipython"):
        return content
    if not isinstance(content, list | tuple | np.ndarray):
        raise UnreadableError(f"has content that is {value_name(content)}, not text", _EXAMPLE)
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
        raise UnreadableError("has a part that is not text, such as an image", "Leave that part out")
    return list(content)


def _objects(value: Any, name: str) -> list[Any]:
    """Return a list of objects, either of which may be JSON as text."""
    listed = None if _is_blank(value) else _parsed(value, name)
    if listed is None:
        return []
    if isinstance(listed, list | tuple):
        objects = [_parsed(each, name) for each in listed]
        if all(isinstance(each, Mapping) for each in objects):
            return objects
    raise UnreadableError(f'has "{name}" that are not a list of objects')


def _tools(beside: Mapping[str, Any], reading: Reading) -> list[Any] | None:
    """Return a record's tools. A function's bare schema is put under "function", where templates look for it."""
    tools: list[Any] = []
    for name in filter(beside.__contains__, ("tools", "functions")):
        try:
            listed = _objects(beside[name], name)
        except UnreadableError:
            raise UnreadableError(f'"{name}" is not a list of objects, nor that as JSON', _dropping(name)) from None
        for tool in listed:
            is_bare = "function" not in tool and (name == "functions" or "parameters" in tool)
            if is_bare and not reading.verbatim_messages:
                tool = {"type": "function", "function": {key: tool[key] for key in tool if key != "type"}}
            tools += [tool] * (name == "tools" or tool not in tools)
    return tools or None


def _variables(beside: Mapping[str, Any]) -> dict[str, Any]:
    """Return the variables that a record sets in the template."""
    parsed = _parsed(beside.get("chat_template_kwargs"), "chat_template_kwargs")
    if not isinstance(parsed, Mapping | None):
        raise UnreadableError(f'"chat_template_kwargs" is {value_name(parsed)}, not an object')
    variables = {name: each for name, each in (parsed or {}).items() if each is not None}
    if "enable_thinking" in beside:  # verl's column
        variables.setdefault("enable_thinking", str(beside["enable_thinking"]).lower() not in ("false", "0"))
    return variables


def plain_text(messages: Sequence[Message]) -> str:
    """Return what was said, a message to a line, with no template. Tokenizers are trained and measured on this."""
    said = []
    for message in messages:
        reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), None)
        content = message.get("content")
        is_parts = isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content)
        said += [reasoning, *([part["text"] for part in content or ()] if is_parts else [content])]
        said += message.get("tool_calls", ())
    return "\n".join(each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in said if each)


def as_plain_text(batch: Batch) -> Batch:
    """Return a batch of conversations with `plain_text` as each one's `text`."""
    texts = [plain_text(decode_conversation(stored).messages).encode() for stored in batch["text"].to_bytes()]
    return replace(batch, columns={**batch.columns, "text": Ragged.from_bytes(texts)})
