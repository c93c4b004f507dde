"""A tokenizer's chat template: where it is stored, and running it as `apply_chat_template` does."""

from collections.abc import Iterator, Mapping
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError

from ..corpus.conversations import REASONING_FIELDS, Conversation, Message
from ..errors import Setting, TokenmillError
from ..tokenizer.files import TokenizerFiles
from ..tokenizer.names import CONFIG_FILE, TEMPLATE_FILE, TEMPLATE_FOLDER
from .sandbox import GENERATION_VARIABLES, Sandbox
from .spec import ChatTemplate

_SEARCHES = frozenset(("split", "rsplit", "partition", "rpartition", "replace", "startswith", "endswith", "find"))


class RefusedError(Exception):
    """The template cannot render this conversation, which makes it a bad record."""


def find_template(files: TokenizerFiles) -> ChatTemplate:
    """Raises `TokenmillError` if the tokenizer has none, or Jinja cannot compile it."""
    settings = files.read_settings(CONFIG_FILE)
    sources = _in_files(files) or _in_settings(settings.get("chat_template"))
    if not sources.get("default", "").strip():
        raise TokenmillError(
            f"{files.name} has no chat template, which conversations need",
            Setting("chat_template", clause="with a Jinja file"),
            "use the tokenizer of a model that was trained to chat",
        )
    template = ChatTemplate(
        default=sources["default"], tool_use=sources.get("tool_use"), special_tokens=_special_tokens(settings)
    )
    for source in filter(None, (template.default, template.tool_use)):
        require_valid(source, f"The chat template of {files.name}")
    return template


def require_valid(source: str, name: str) -> None:
    try:
        Sandbox().compile(source)
    except jinja2.TemplateSyntaxError as error:
        problem = str(error.message).rstrip(".")
        raise TokenmillError(
            f"{name} is not valid Jinja, in line {error.lineno}: {problem}",
            Setting("chat_template", clause="with a mended one"),
        ) from None


def _in_files(files: TokenizerFiles) -> dict[str, str]:
    names = {"default": TEMPLATE_FILE, "tool_use": f"{TEMPLATE_FOLDER}/tool_use.jinja"}
    try:
        return {use: files.contents[name].decode() for use, name in names.items() if name in files.contents}
    except UnicodeDecodeError:
        raise TokenmillError(f"The chat template of {files.name} is not UTF-8. Save it as that.") from None


def _in_settings(stored: Any) -> dict[str, str]:
    """One template, or several by name."""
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
    """One compiled template."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = Sandbox()
        tree = sandbox.parse(source)
        self.has_generation_marks = any(name.name in GENERATION_VARIABLES for name in tree.find_all(nodes.Name))
        self.sought = frozenset(_sought_texts(tree))  # what it may look for in a message, such as </think>
        self.eos_token = special_tokens.get("eos_token")
        self._template = sandbox.from_string(tree)
        self._globals = {**sandbox.globals, **special_tokens, "documents": None}

    def render(self, conversation: Conversation, *, prompt: bool = False, marks: tuple[str, str] = ("", "")) -> str:
        """`prompt` is add_generation_prompt. `marks` go around each `{% generation %}` block."""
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


def _aliased(message: Message) -> Message:
    """Templates read reasoning under two names, and transformers fills in both."""
    for name in REASONING_FIELDS:
        if name in message:
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def _sought_texts(tree: nodes.Template) -> Iterator[str]:
    """The constants that are searched for, or given a name. Plain words are left out: they are keys and roles."""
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
