"""The Compare tab shows two tokenizers side by side. Each panel has its own events, so neither waits."""

import json
from typing import Any

import gradio as gr

from ..arguments.checks import require
from ..conversations.chat_encoder import encode_record
from ..conversations.template import template_sources
from ..errors import Setting, TokenmillError, with_remedies
from ..report.figures import marked_pieces, pieces_of
from ..tokenizer.backend import Backend
from .visits import YOURS, Shelf, Visit
from .wording import AT_ONCE, MAX_TEXT_CHARS, POLL_SECONDS, explain, html, kept

TEXT = 'Tokenizers aren\'t magic: 1234567 naïve cafés, 東京, नमस्ते\n\ndef greet(name):\n    return f"Hello, {name}!"'
CONVERSATION = """[
  {"role": "user", "content": "What is a token?"},
  {"role": "assistant", "content": "A piece of text that has an id."},
  {"role": "user", "content": "Thanks!"},
  {"role": "assistant", "content": "Any time."}
]"""
KINDS = ("Text", "Conversation")
WAIT_SECONDS = 0.2  # for a tokenizer, before its panel says that it is loading
_WITHOUT_TEMPLATE = 'Choose the tokenizer of a chat model, or write {"prompt": "...", "completion": "..."}.'
_MESSAGES = 'write a list of messages, such as [{"role": "user", "content": "Hi"}, ...]'


class CompareTab:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._kind = gr.Radio(
            list(KINDS), value=KINDS[0], label="Input", show_label=False, container=False, **kept("kind")
        )
        self._boxes = [
            gr.Textbox(TEXT, label="Text", lines=4, max_lines=12, **kept("text")),
            gr.Textbox(
                CONVERSATION, label="Messages, as JSON", lines=6, max_lines=12, visible=False, **kept("messages")
            ),
        ]
        self._special_as_text = gr.Checkbox(
            label="Treat special tokens as text", container=False, **kept("special_as_text")
        )
        self.typed = [self._kind, *self._boxes, self._special_as_text]
        choices = [*shelf.labels, YOURS]
        self.pickers = []
        self._panels = []
        with gr.Row():
            for side, label in zip(("left", "right"), choices, strict=False):
                with gr.Column():
                    self.pickers.append(gr.Dropdown(choices, value=label, label=f"Tokenizer on the {side}"))
                    self._panels.append(gr.HTML(elem_id=side, container=True, padding=True))
        self._legend = gr.HTML(html("legend", is_text=True), elem_id="legend")

    def listen(self, visit: gr.State, triggers: list[Any]) -> None:
        """Connect the tab's events. `triggers` are those from outside it that call for new panels."""
        self._kind.change(switch, [self._kind], [*self._boxes, self._legend], **AT_ONCE)
        for picker, panel in zip(self.pickers, self._panels, strict=True):
            timer = gr.Timer(POLL_SECONDS, active=False)
            events = [*triggers, timer.tick, *(control.change for control in (picker, *self.typed))]
            gr.on(events, self.show, [visit, picker, *self.typed], [panel, timer], **AT_ONCE)

    def show(self, event: gr.EventData, visit: Visit, label: str, *typed: Any) -> tuple[str, gr.Timer]:
        """Return the panel, and its timer, which runs for as long as the tokenizer is loading."""
        retry = not isinstance(event.target, gr.Textbox | gr.Timer)  # so that typing does not ask a failing Hub again
        try:
            choice = visit.choose(self._shelf, label, wait=WAIT_SECONDS, retry=retry)
        except TokenmillError:  # its message is for whoever runs the server
            problem = f"{label} could not be loaded. Choose another, and try this one again later."
            return html("problem", problem), gr.Timer(active=False)
        if choice:
            return _panel(choice, visit, *typed), gr.Timer(active=False)
        if label == YOURS:
            return html("note", "Train one in the other tab, and it appears here."), gr.Timer(active=False)
        return html("loading", f"Loading {label}"), gr.Timer(active=True)


def switch(kind: str) -> list[Any]:
    return [*(gr.Textbox(visible=each == kind) for each in KINDS), html("legend", is_text=kind == "Text")]


def _panel(choice: Backend, visit: Visit, kind: str, text: str, conversation: str, special_as_text: bool) -> str:
    tokenizer = choice if special_as_text else choice.special_token_parser
    origin = visit.trained.corpus_name if visit.trained and choice.name == YOURS else None
    try:
        if kind == "Text":
            return text_panel(tokenizer, text or "", origin)
        if not (conversation or "").strip():
            return html("note", with_remedies("There is no conversation yet", [_MESSAGES]))
        return conversation_panel(tokenizer, conversation)
    except TokenmillError as error:
        needs_template = any(isinstance(each, Setting) and each.argument == "chat_template" for each in error.remedies)
        if needs_template and not template_sources(choice.files):
            return html("note", f"{choice.name} has no chat template. {_WITHOUT_TEMPLATE}")
        return html("problem", explain(error))


def text_panel(tokenizer: Backend, text: str, origin: str | None) -> str:
    """Render a text's tokens. `origin` names the file that the visitor's own tokenizer was trained on."""
    shown = text[:MAX_TEXT_CHARS].encode(errors="replace")
    return html(
        "text_panel",
        pieces_of(tokenizer, shown.decode()),
        size=len(shown),
        vocab_size=tokenizer.vocab_size,
        origin=origin,
        cut=(MAX_TEXT_CHARS, len(text)) if len(text) > MAX_TEXT_CHARS else None,
    )


def conversation_panel(tokenizer: Backend, typed: str) -> str:
    """Render a conversation by its chat template, with the tokens that fine-tuning learns marked."""
    ids, mask = encode_record(tokenizer, _parse(typed))
    return html("conversation_panel", marked_pieces(tokenizer, ids, mask), learned=sum(mask))


def _parse(typed: str) -> dict[str, Any]:
    """Parse a list of messages, or a dataset's record of a conversation."""
    require(len(typed) <= MAX_TEXT_CHARS, f"A conversation may have at most {MAX_TEXT_CHARS:,} characters here.")
    try:
        value = json.loads(typed)
    except (ValueError, RecursionError) as error:
        raise TokenmillError(f"The conversation is not JSON ({error})", _MESSAGES) from None
    return value if isinstance(value, dict) else {"messages": value}
