"""The Compare tab: two tokenizers side by side. Each panel has events of its own, so neither waits for the other."""

from typing import Any, NamedTuple

import gradio as gr

from ..errors import TokenmillError
from .limits import AT_ONCE
from .markup import html
from .panels import conversation_panel, text_panel
from .shelf import YOURS, Choice, Shelf
from .visit import Visit
from .wording import explain

TEXT = 'Tokenizers aren\'t magic: 1234567 naïve cafés, 東京, नमस्ते\n\ndef greet(name):\n    return f"Hello, {name}!"'
CONVERSATION = """[
  {"role": "user", "content": "What is a token?"},
  {"role": "assistant", "content": "A piece of text that has an id."},
  {"role": "user", "content": "Thanks!"},
  {"role": "assistant", "content": "Any time."}
]"""
KINDS = ("Text", "Conversation")
WAIT_SECONDS = 0.2  # for a tokenizer, before its panel says that it is loading
POLL_SECONDS = 0.5


class Typed(NamedTuple):
    kind: str
    text: str
    conversation: str
    special_as_text: bool


class CompareTab:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._kind = gr.Radio(list(KINDS), value=KINDS[0], label="Input", show_label=False, container=False)
        self._boxes = [
            gr.Textbox(TEXT, label="Text", lines=4, max_lines=12, elem_id="text"),
            gr.Textbox(CONVERSATION, label="Messages, as JSON", lines=6, max_lines=12, visible=False),
        ]
        self._special_as_text = gr.Checkbox(label="Treat special tokens as text", container=False)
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
        """`triggers` are the events from outside this tab that call for new panels."""
        self._kind.change(switch, [self._kind], [*self._boxes, self._legend], **AT_ONCE)
        typed = [self._kind, *self._boxes, self._special_as_text]
        for picker, panel in zip(self.pickers, self._panels, strict=True):
            timer = gr.Timer(POLL_SECONDS, active=False)
            events = [*triggers, timer.tick, *(control.change for control in (picker, *typed))]
            gr.on(events, self.show, [visit, picker, *typed], [panel, timer], **AT_ONCE)

    def show(self, event: gr.EventData, visit: Visit, label: str, *typed: Any) -> tuple[str, gr.Timer]:
        """The panel, and its timer, which runs for as long as the tokenizer is loading."""
        retry = not isinstance(event.target, gr.Textbox | gr.Timer)  # so that typing does not ask a failing Hub again
        try:
            choice = visit.choose(self._shelf, label, wait=WAIT_SECONDS, retry=retry)
        except TokenmillError:  # its message is for whoever runs the server
            problem = f"{label} could not be loaded. Choose another, and try this one again later."
            return html("problem", problem), gr.Timer(active=False)
        if choice:
            return _panel(choice, Typed(*typed), visit), gr.Timer(active=False)
        if label == YOURS:
            return html("note", "Train one in the other tab, and it appears here."), gr.Timer(active=False)
        return html("loading", f"Loading {label}"), gr.Timer(active=True)


def switch(kind: str) -> list[Any]:
    return [*(gr.Textbox(visible=each == kind) for each in KINDS), html("legend", is_text=kind == "Text")]


def _panel(choice: Choice, typed: Typed, visit: Visit) -> str:
    tokenizer = choice.tokenizer(special_as_text=typed.special_as_text)
    origin = visit.trained.corpus_name if visit.trained and choice.label == YOURS else None
    try:
        if typed.kind == "Text":
            return text_panel(tokenizer, typed.text or "", origin)
        return conversation_panel(tokenizer, typed.conversation or "")
    except TokenmillError as error:
        return html("problem", explain(error).replace(choice.files.name, choice.label))
