"""Build the page and its Train tab: upload a corpus, train on it, read the report and download the tokenizer."""

import json
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.utils import get_upload_folder

from ..errors import TokenmillError
from .compare_tab import CompareTab
from .visits import HELD_OUT, YOURS, Corpus, Form, Shelf, Visit, require_size, resume
from .wording import (
    AT_ONCE,
    DOCUMENT_KINDS,
    FILE_TYPES,
    KEPT_SECONDS,
    LABELS,
    MAX_UPLOAD_BYTES,
    MAX_UPLOAD_MB,
    MAX_VOCAB_SIZE,
    MIN_VOCAB_SIZE,
    POLL_SECONDS,
    explain,
    html,
    kept,
    script,
)

PATTERNS = [("GPT-2", "gpt2"), ("cl100k (GPT-4)", "cl100k"), ("o200k (GPT-4o)", "o200k")]
LIMITS = (
    f"One file of up to {MAX_UPLOAD_MB} MB ({', '.join(FILE_TYPES)}). {HELD_OUT:.0%} of its documents "
    "are held out for the report. It is deleted within an hour of your leaving."
)
START = "Train the tokenizer"
BUSY = "Training, after any visitors ahead of you…"
MAX_NAME_CHARS = 100
WAIT_SECONDS = 3  # for the tokenizer to compare with


class TrainTab:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        with gr.Row():
            with gr.Column():
                # Gradio's own button says nothing to the server of a file that is too large, words the limit in other
                # units, and gives two visitors' equal files one path.
                self._upload = gr.HTML(
                    html("upload", FILE_TYPES, MAX_UPLOAD_BYTES),
                    js_on_load=script("upload.js"),
                    elem_id="upload",
                )
                self._received = gr.HTML(elem_id="received")
                gr.HTML(html("note", LIMITS), elem_id="limits")
                reading = _reading_controls(Form())
            with gr.Column():
                self.form = [*reading, *_vocabulary_controls(Form())]
        self._start = gr.Button(START, variant="primary")
        self._problem = gr.HTML(elem_id="problem")
        self._status = gr.HTML(elem_id="status")
        self.result = gr.HTML(elem_id="result")

    def listen(self, visit: gr.State, arrived: Any, left: gr.Dropdown, right: gr.Dropdown) -> None:
        """Connect the tab's events. `arrived` sets `visit`; `left` and `right` are the other tab's pickers."""
        timer = gr.Timer(POLL_SECONDS, active=False)
        progress = [self._start, self._problem, timer]
        show_status = dict(AT_ONCE, fn=status_of, inputs=[visit, *self.form], outputs=[self._status])
        arrived.then(restore, [visit], [*progress, self.result, self._received, *self.form], **AT_ONCE)
        self._upload.upload(receive, [visit], [visit, self._received, self._problem], **AT_ONCE).then(**show_status)
        self._start.click(self.start, [visit, left, *self.form], progress, **AT_ONCE)
        timer.tick(poll, [visit], [*progress, self.result, right], **AT_ONCE).then(**show_status)
        gr.on([self.result.change, *(control.change for control in self.form)], **show_status)

    def start(self, visit: Visit, beside: str, *values: Any) -> list[Any]:
        """Start to train on the visitor's file, and return the progress."""
        try:
            other = visit.choose(self._shelf, beside, wait=WAIT_SECONDS)
        except TokenmillError:
            other = None
        try:
            visit.start(Form(*values), other)
        except TokenmillError as error:
            return _progress(is_training=False, problem=explain(error))
        return _progress(is_training=True)


def _progress(*, is_training: bool, problem: str = "") -> list[Any]:
    """Return the button, the problem, and a timer that runs until the training ends."""
    button = gr.Button(BUSY if is_training else START, interactive=not is_training)
    return [button, problem and html("problem", problem), gr.Timer(active=is_training)]


def poll(visit: Visit) -> Any:
    """Return the progress, the result and the tokenizer to show in Compare, once the training has ended."""
    if visit.is_training:
        return gr.skip()
    made = [gr.skip()] * 2 if visit.problem else [html("result", visit.trained), YOURS]
    return [*_progress(is_training=False, problem=visit.problem), *made]


def _named(argument: str) -> dict[str, Any]:
    return {"label": LABELS[argument], **kept(argument)}


def _reading_controls(form: Form) -> list[Any]:
    return [
        gr.Radio(list(DOCUMENT_KINDS), value=form.sample_by, **_named("sample_by")),
        gr.Textbox(form.text_column, info="In JSON or CSV", max_lines=1, **_named("text_column")),
        gr.Checkbox(form.skips_bad_records, **_named("on_bad_record")),
    ]


def _vocabulary_controls(form: Form) -> list[Any]:
    sizes = f"From {MIN_VOCAB_SIZE:,} to {MAX_VOCAB_SIZE:,} ids"
    return [
        gr.Number(form.vocab_size, info=sizes, **_named("vocab_size")),  # a slider would change it in silence
        gr.Radio(PATTERNS, value=form.pre_tokenizer, **_named("pre_tokenizer")),
        gr.Checkbox(form.individual_digits, **_named("individual_digits")),
        gr.Textbox(form.special_tokens, info="With spaces between", max_lines=1, **_named("special_tokens")),
    ]


def restore(visit: Visit) -> list[Any]:
    """Return the progress, the result, the file and the last training's settings, for a page that was reloaded."""
    progress = _progress(is_training=visit.is_training, problem=visit.problem)
    settings = visit.form or [gr.skip()] * len(Form())
    return [*progress, html("result", visit.trained), html("received", visit.corpus), *settings]


def receive(visit: Visit, sent: gr.EventData) -> tuple[Visit, str, str]:
    """Take in an upload. upload.js sends its name and size, and its path in the server's cache if it got there."""
    visit.corpus, visit.problem = None, ""
    name = str(sent.name)[-MAX_NAME_CHARS:]
    upload = Path(str(sent.path)).resolve()
    try:
        require_size(name, sent.size)
        if not (upload.is_relative_to(Path(get_upload_folder()).resolve()) and upload.is_file()):
            raise TokenmillError(f"{name} did not arrive", "upload it again")
        visit.corpus = Corpus(name, upload)
    except TokenmillError as error:
        return visit, html("problem", explain(error)), ""
    return visit, html("received", visit.corpus), ""


def status_of(visit: Visit, *values: Any) -> str:
    """Return what the result was made from, and whether that is still what the form says."""
    trained = visit.trained
    if trained is None:
        return ""
    has_other_file = visit.corpus is None or visit.corpus.id != trained.corpus_id
    return html("status", trained, has_other_file=has_other_file, has_other_settings=Form(*values) != trained.form)


def build(shelf: Shelf) -> gr.Blocks:
    """Return the whole page, with both tabs and their events."""
    with gr.Blocks(title="tokenmill playground", analytics_enabled=False, delete_cache=(KEPT_SECONDS,) * 2) as page:
        visit = gr.State(Visit())  # each session gets a copy
        key = gr.Textbox(visible=False)
        gr.Markdown("# tokenmill playground\nSee how tokenizers cut your text, or train one of your own.")
        gr.HTML(html("connection"), js_on_load=script("connection.js"), elem_id="connection")
        with gr.Tab("Compare"):
            compare = CompareTab(shelf)
        with gr.Tab("Train"):
            train = TrainTab(shelf)
        controls = [*compare.typed, *train.form]
        names = json.dumps([control.elem_id for control in controls])
        as_typed = f"(...values) => {names}.map((name, at) => history.state?.[name] ?? values[at])"
        page.load(None, controls, controls, js=as_typed)
        arrived = page.load(resume, [key, visit], [visit], js=script("key.js"), queue=False)
        compare.listen(visit, [page.load, train.result.change])
        train.listen(visit, arrived, *compare.pickers)
    return page.queue(api_open=False)
