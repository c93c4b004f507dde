"""Find a tokenizer's chat template, and run it as `apply_chat_template` does, with the same sandbox and filters.

Templates differ in the form that they expect of a message, so each is first tried on a few small conversations.
"""

import datetime
import functools
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..corpus.conversations import REASONING_FIELDS, Conversation, Message
from ..errors import Setting, TokenmillError
from ..tokenizer.files import CONFIG_FILE, TEMPLATE_FILE, TEMPLATE_FOLDER, TokenizerFiles
from . import Chat, LossOn

# What `strftime_now` gives, so that output does not depend on the day. Llama 3's templates fall back on this date.
TODAY = datetime.datetime(2024, 7, 26)
# The variables that are printed around the body of `{% generation %}`.
GENERATION_VARIABLES = ("tokenmill_generation_start", "tokenmill_generation_end")
# For a tokenizer that has no template: a prompt, its completion and EOS, with the last two learned.
COMPLETION_TEMPLATE = """\
{% for message in messages %}
{% if message.role == "assistant" and loop.last %}
{% generation %}{{ message.content ~ eos_token }}{% endgeneration %}
{% elif message.role == "user" and loop.revindex <= 2 or message.role == "system" %}
{{ message.content ~ ("\\n\\n" if message.role == "system" else "") }}{% else %}
{{ raise_exception("with no chat template, there can be only one prompt and one completion") }}
{% endif %}
{% endfor %}
"""
SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "F.", "parameters": {"type": "object", "properties": {}, "required": []}},
}

_DICT_ATTRIBUTES = frozenset(dir(dict))
_ALLOWED = {
    dict: frozenset(("get", "items", "keys", "values")),
    str: frozenset(("strip", "lstrip", "rstrip", "split", "replace", "startswith", "endswith")),
    LoopContext: frozenset(("index", "index0", "first", "last", "length", "previtem", "nextitem")),
}
_SEARCHES = frozenset(("split", "rsplit", "partition", "rpartition", "replace", "startswith", "endswith", "find"))
_SAID_FIELDS = ("role", "content", *REASONING_FIELDS)
_CONTAINER_USES = frozenset(("length", "count", "first", "last", "list", "reverse", "get", "items", "keys", "values"))
_TYPE_TESTS = frozenset(
    ("defined", "undefined", "none", "true", "false", "string", "mapping", "iterable", "sequence", "number", "default")
)


class RefusedError(Exception):
    """The template cannot render this conversation, which makes it a bad record. It may carry remedies too."""


def find_chat(files: TokenizerFiles, loss_on: LossOn = "assistant", *, verbatim: bool = False) -> Chat:
    """Return a tokenizer's template with these settings. Raise `TokenmillError` if it has none, or a broken one."""
    settings = files.read_settings(CONFIG_FILE)
    sources = template_sources(files)
    if not sources:
        raise TokenmillError(
            f"{files.name} has no chat template, which conversations need",
            Setting("chat_template", clause="with a Jinja file"),
            "use the tokenizer of a model that was trained to chat",
        )
    for source in filter(None, (sources["default"], sources.get("tool_use"))):
        require_valid(source, f"The chat template of {files.name}")
    return Chat(
        template=sources["default"],
        tool_template=sources.get("tool_use"),
        special_tokens=_special_tokens(settings),
        loss_on=loss_on,
        verbatim=verbatim,
    )


def template_sources(files: TokenizerFiles) -> dict[str, str]:
    """Return a tokenizer's templates by their use, or nothing if it has no default one."""
    sources = _in_files(files) or _in_settings(files.read_settings(CONFIG_FILE).get("chat_template"))
    return sources if sources.get("default", "").strip() else {}


def require_valid(source: str, name: str) -> None:
    """Raise `TokenmillError` unless Jinja can compile a template. `name` starts the message."""
    try:
        _compile(source, is_watched=False)
    except jinja2.TemplateSyntaxError as error:
        problem = str(error.message).rstrip(".")
        raise TokenmillError(
            f"{name} is not valid Jinja, in line {error.lineno}: {problem}",
            Setting("chat_template", clause="with a mended one"),
        ) from None


@functools.lru_cache(maxsize=16)
def _compile(source: str, *, is_watched: bool) -> tuple[jinja2.Template, bool, frozenset[str]]:
    """Return a template, whether it has generation marks, and what it may seek in a message, such as </think>."""
    sandbox = Sandbox()
    tree = sandbox.parse(source)
    has_marks = any(name.name in GENERATION_VARIABLES for name in tree.find_all(nodes.Name))
    sought = frozenset(_sought_texts(tree))
    if is_watched:
        sandbox.filters["watch"] = lambda value, watch, use, text: watch(value, use, text)
        for node in list(tree.find_all(nodes.Node)):
            _watch(node)
        tree.set_environment(sandbox)
    return sandbox.from_string(tree), has_marks, sought


def _in_files(files: TokenizerFiles) -> dict[str, str]:
    names = {"default": TEMPLATE_FILE, "tool_use": f"{TEMPLATE_FOLDER}/tool_use.jinja"}
    try:
        return {use: files.contents[name].decode() for use, name in names.items() if name in files.contents}
    except UnicodeDecodeError:
        raise TokenmillError(f"The chat template of {files.name} is not UTF-8. Save it as that.") from None


def _in_settings(stored: Any) -> dict[str, str]:
    """Return the templates of tokenizer_config.json, which holds one, or several by name."""
    if isinstance(stored, list):
        stored = {each.get("name"): each.get("template") for each in stored if isinstance(each, dict)}
    named = stored if isinstance(stored, dict) else {"default": stored}
    return {name: source for name, source in named.items() if isinstance(source, str)}


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    extra = settings.get("extra_special_tokens")
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


class Program:
    """A program is one compiled template. It knows which form of a message that template expects."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], *, is_watched: bool = False) -> None:
        """A watched program tells the variable `tokenmill_watch` of each value that it looks into: see `_watch`."""
        self._template, self.has_generation_marks, self.sought = _compile(source, is_watched=is_watched)
        self.eos_token = special_tokens.get("eos_token")
        self.bos_token = special_tokens.get("bos_token")
        self._source = source
        self._globals = {**self._template.globals, **special_tokens, "documents": None}
        self._takes = functools.cache(self._try_content)

    def render(self, conversation: Conversation, *, prompt: bool = False, marks: tuple[str, str] = ("", "")) -> str:
        """Return the text. `prompt` is add_generation_prompt, and `marks` go around each `{% generation %}` block."""
        variables = {
            **self._globals,
            **conversation.variables,
            "messages": [
                each if len(each) == 2 and "content" in each else _aliased(each) for each in conversation.messages
            ],
            "tools": conversation.tools,
            "add_generation_prompt": prompt,
            GENERATION_VARIABLES[0]: marks[0],
            GENERATION_VARIABLES[1]: marks[1],
        }
        try:
            return "".join(self._template.root_render_func(self._template.new_context(variables, shared=True)))
        except SecurityError as error:
            raise TokenmillError(
                f"The chat template does what Jinja's sandbox forbids ({error})",
                Setting("chat_template", clause="with another"),
            ) from None
        except Exception as error:  # a template can fail as any Python expression can
            cause = str(error) if type(error) is jinja2.TemplateError else f"{type(error).__name__}: {error}"
            raise RefusedError(f"the chat template refuses the conversation ({cause[:300]!r})") from None

    def adapt(self, conversation: Conversation) -> Conversation:
        """Return a conversation in the form that the template expects. It might print another as Python does."""
        as_parts = self._needs_parts
        if not as_parts and plain_contents(conversation.messages):
            return conversation
        messages = [
            each if len(each) == 2 and type(each["content"]) is str and not as_parts else self._adapted(each)
            for each in conversation.messages
        ]
        return msgspec.structs.replace(conversation, messages=messages)

    def _adapted(self, message: Message) -> Message:
        role = message["role"]
        content = message["content"]
        is_list = isinstance(content, list) and len(content) > 0
        if is_list and all(
            isinstance(part, dict) and part.get("type") == "text" and "text" in part for part in content
        ):
            if not self._takes(role, "parts", self._needs_parts):
                content = "".join(str(part["text"]) for part in content)
        elif not isinstance(content, str) and not (isinstance(content, dict | list) and self._takes(role, "object")):
            content = _to_json(content)
        if isinstance(content, str) and self._needs_parts and not self._takes(role, "text", True):
            content = [{"type": "text", "text": content}]
        if "tool_calls" not in message:
            if role in ("user", "assistant") and not self._prints_any_field:  # without metadata, a skeleton can serve
                message = {key: message[key] for key in message if key in self._source or key in _SAID_FIELDS}
            return message | {"content": content}
        calls = []
        for call in message["tool_calls"]:
            arguments = call["function"]["arguments"]
            if isinstance(arguments, str) and self._call_forms and all(kind is dict for kind, _ in self._call_forms):
                raise RefusedError("a tool call's arguments are not a JSON object, which the chat template needs")
            if not isinstance(arguments, str) and self._call_forms and self._call_forms[0][0] is str:
                call = call | {"function": call["function"] | {"arguments": _to_json(arguments)}}
            calls.append(call)
        if not message["content"] and self._call_forms and self._call_forms[0][1] is None:
            content = None
        return message | {"content": content, "tool_calls": calls}

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Return whether a question or an answer is printed only as a list of parts, as for vision models."""
        return any(not self._takes(role, "text") and self._takes(role, "parts", True) for role in ("user", "assistant"))

    @functools.cached_property
    def _prints_any_field(self) -> bool:
        """Return whether the template prints fields that it does not name, as it would a whole message as JSON."""
        text = self._attempt([{"role": role, "content": "x", "Zq4": "Zq5"} for role in ("user", "assistant")])
        return not text or "Zq5" in text

    def _try_content(self, role: str, form: str, others_as_parts: bool = False) -> bool:
        """Return whether the template prints a role's content properly when it is text, parts or an object."""
        content = {"text": "Zq1", "parts": [{"type": "text", "text": "Zq1"}], "object": {"Zq0": "Zq1"}}[form]
        other: Any = [{"type": "text", "text": "x"}] if others_as_parts else "x"
        messages = [{"role": each, "content": content if each == role else other} for each in ("user", "assistant")]
        if role in ("tool", "ipython"):
            kind, empty = self._call_forms[0] if self._call_forms else (dict, "")
            messages[1:] = [_sample_call(kind, empty), {"role": role, "content": content, "tool_call_id": "123456789"}]
        elif role not in ("user", "assistant"):
            messages.insert(0, {"role": role, "content": content})
        text = self._attempt(messages)
        return "Zq1" in text and "'Zq1'" not in text and (form != "parts" or '"text": "Zq1"' not in text)

    @functools.cached_property
    def _call_forms(self) -> list[tuple[type, str | None]]:
        """Return each type of arguments, with each empty content beside them, of which the template prints a call."""
        question = {"role": "user", "content": [{"type": "text", "text": "x"}] if self._needs_parts else "x"}
        forms: list[tuple[type, str | None]] = []
        for kind, empty in itertools.product((dict, str), ("", None)):
            text = self._attempt([question, _sample_call(kind, empty)], [SAMPLE_TOOL])
            if "Zq3" in text and "'Zq2': " not in text and '\\"Zq3' not in text:
                forms.append((kind, empty))
        return forms

    def _attempt(self, messages: list[Message], tools: Any = None) -> str:
        try:
            return self.render(Conversation(messages, tools))
        except RefusedError:
            return ""


def plain_contents(messages: list[Message]) -> list[str] | None:
    """Return the messages' contents if each has a role, a text and nothing else, or else None."""
    contents: list[Any] = list(map(dict.get, messages, itertools.repeat("content")))
    return contents if sum(map(len, messages)) == 2 * len(messages) and set(map(type, contents)) == {str} else None


def _sample_call(kind: type, content: str | None) -> Message:
    arguments = {"Zq2": "Zq3"}
    function = {"name": "f", "arguments": arguments if kind is dict else _to_json(arguments)}
    call = {"type": "function", "id": "123456789", "function": function}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def _aliased(message: Message) -> Message:
    """Return a message with its reasoning under both names that templates read, as transformers does."""
    for name in REASONING_FIELDS:
        if name in message:
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def _watch(node: nodes.Node) -> None:
    """Pass each operand of a node through `tokenmill_watch(value, use, text)`, unless the node only passes it on.

    The use is "seek" for a constant `text`, "trim", "index" (which tells nothing of a container's items), "print"
    (which copies a str), "escape" (which changes the strs around it), or "read" for anything else.
    """

    def watched(operand: Any, use: str, text: Any = None) -> Any:
        arguments = [nodes.Name("tokenmill_watch", "load"), nodes.Const(use), nodes.Const(text)]
        return nodes.Filter(operand or nodes.Const(None), "watch", arguments, [], None, None, lineno=node.lineno or 1)

    def constant(operands: list[Any]) -> Any:
        return operands[0].value if operands and isinstance(operands[0], nodes.Const) else ...

    def use_of(name: str, arguments: list[Any]) -> tuple[str, Any]:
        first = constant(arguments)
        if name in ("trim", "strip", "lstrip", "rstrip") and (not arguments or str(first).isspace()):
            return "trim", None
        if name in _SEARCHES and isinstance(first, str) and first:
            return "seek", first
        by_role = name in ("selectattr", "rejectattr", "map") and first in ("role", "type")
        return "index" if by_role or name in _CONTAINER_USES else "print" if name == "string" else "read", None

    match node:
        case nodes.Compare(expr=left, ops=[other]) if constant([left]) is not ...:
            other.expr = watched(other.expr, "seek", left.value)  # type: ignore[attr-defined]
        case nodes.Compare(ops=[other]) if other.op in ("eq", "ne") and constant([other.expr]) is not ...:
            node.expr = watched(node.expr, "seek", constant([other.expr]))
        case nodes.Compare():
            for side in (node, *node.ops):
                side.expr = watched(side.expr, "read")  # type: ignore[attr-defined]
        case nodes.Filter(name="safe" | "e" | "escape" | "forceescape") | nodes.Filter(node=None):
            node.node = watched(node.node, "escape")
        case nodes.Filter() | nodes.Test() if node.name not in _TYPE_TESTS:
            node.node = watched(node.node, *use_of(node.name, node.args))
            node.args = [watched(each, "read") for each in node.args]
        case nodes.Call(node=nodes.Getattr() as method):
            method.node = watched(method.node, *use_of(method.attr, node.args))
            node.args = [watched(each, "read") for each in node.args]
        case nodes.Getitem():
            node.node = watched(node.node, "index")
            node.arg = node.arg if isinstance(node.arg, nodes.Slice) else watched(node.arg, "read")
        case nodes.For():
            node.iter = watched(node.iter, "index")
        case nodes.Output() | nodes.Concat():
            node.nodes = [watched(each, "print") for each in node.nodes]
        case nodes.Mod() | nodes.Mul():
            node.left, node.right = watched(node.left, "read"), watched(node.right, "read")
        case nodes.EvalContextModifier():
            node.options[0].value = watched(node.options[0].value, "escape")


def _sought_texts(tree: nodes.Template) -> Iterator[str]:
    """Yield the constants that a template searches for, or names. Plain words are left out: they are keys and roles."""
    candidates: list[nodes.Node] = [node.expr for node in tree.find_all(nodes.Compare)]
    candidates += [node.node for node in tree.find_all(nodes.Assign)]
    for call in tree.find_all(nodes.Call):
        candidates += call.args if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCHES else ()
    for step in tree.find_all(nodes.Filter):
        candidates += step.args if step.name in _SEARCHES else ()
    for node in candidates:
        text = node.value.strip() if isinstance(node, nodes.Const) and isinstance(node.value, str) else ""
        if 2 < len(text) < 100 and not text.isidentifier():
            yield text


class _Generation(Extension):
    """This prints `GENERATION_VARIABLES` around the body of `{% generation %}`."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        start, end = (nodes.Output([nodes.Name(name, "load")]) for name in GENERATION_VARIABLES)
        return nodes.Scope([start, *body, end]).set_lineno(line)


class _Namespace(jinja2.utils.Namespace):
    """This is Jinja's `namespace`, with the values in its `__dict__`, where they are quick to reach."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not hold {name!r}")
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


class Sandbox(ImmutableSandboxedEnvironment):
    """The sandbox's own checks take most of a template's time, so lookups that it always allows go past them."""

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        self.filters["tojson"] = _to_json
        self.globals |= {"raise_exception": _raise, "strftime_now": _today, "namespace": _Namespace, "dict": _dict}
        del self.filters["random"], self.globals["lipsum"]  # the same conversation must always give the same ids

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is _Namespace and attribute in obj.__dict__:
            return obj.__dict__[attribute]
        if attribute in _ALLOWED.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Return JSON. Unlike Jinja's own filter, this leaves `<` and `&` alone."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _today(pattern: str) -> str:
    return TODAY.strftime(pattern)


def _dict(*args: Any, **kwargs: Any) -> dict[Any, Any]:
    """Make a dict. The class itself would hand a template `dict.update`."""
    return dict(*args, **kwargs)


_dict.fromkeys = dict.fromkeys  # type: ignore[attr-defined]
