"""Build the page and its Train tab: upload a corpus, train on it, read the report and download the tokenizer."""

from pathlib import Path
from typing import Any

import gradio as gr
from gradio.utils import get_upload_folder

from ..errors import TokenmillError
from .compare_tab import CompareTab
from .shelf import YOURS, Shelf
from .training import HELD_OUT, Corpus, Form, Visit, require_size, resume, train
from .wording import (
    AT_ONCE,
    DOCUMENT_KINDS,
    FILE_TYPES,
    KEPT_SECONDS,
    LABELS,
    MAX_JOBS,
    MAX_UPLOAD_BYTES,
    MAX_UPLOAD_MB,
    MAX_VOCAB_SIZE,
    MAX_WAITING,
    MIN_VOCAB_SIZE,
    explain,
    html,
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
WAIT_SECONDS = 3  # for the tokenizer to compare with; others are waiting to train
POLL_SECONDS = 1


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
                self._form = [*reading, *_vocabulary_controls(Form())]
        self._start = gr.Button(START, variant="primary")
        self._problem = gr.HTML(elem_id="problem")
        self._status = gr.HTML(elem_id="status")
        self.result = gr.HTML(elem_id="result")

    def listen(self, visit: gr.State, arrived: Any, left: gr.Dropdown, right: gr.Dropdown) -> None:
        """Connect the tab's events. `arrived` sets `visit`; `left` and `right` are the other tab's pickers."""
        timer = gr.Timer(POLL_SECONDS, active=False)
        show_result = dict(AT_ONCE, fn=result_of, inputs=[visit], outputs=[self.result, timer])
        show_status = dict(AT_ONCE, fn=status_of, inputs=[visit, *self._form], outputs=[self._status])
        arrived.then(restore, [visit], [self._received, *self._form], **AT_ONCE).then(**show_result)
        self._upload.upload(receive, [visit], [visit, self._received, self._problem], **AT_ONCE).then(**show_status)
        started = self._start.click(lambda: gr.Button(BUSY, interactive=False), None, [self._start], **AT_ONCE)
        ended = started.then(
            self.train,
            [visit, left, *self._form],
            [visit, self._problem, self._status, right],
            concurrency_limit=MAX_JOBS,
            show_progress="hidden",
        )
        ended.then(lambda: gr.Button(START, interactive=True), None, [self._start], **AT_ONCE)
        ended.then(**show_result)
        timer.tick(**show_result)
        gr.on([self.result.change, *(control.change for control in self._form)], **show_status)

    def train(self, visit: Visit, beside: str, *values: Any) -> tuple[Visit, str, str, Any]:
        """Train on the visitor's file. A failure leaves the last result as it was."""
        corpus = visit.corpus
        if corpus is None:
            return visit, html("problem", "Upload a corpus first."), status_of(visit, *values), gr.skip()
        try:
            other = visit.choose(self._shelf, beside, wait=WAIT_SECONDS)
        except TokenmillError:
            other = None
        visit.is_training = True
        try:
            visit.trained = train(corpus, Form(*values), other)
        except TokenmillError as error:
            return visit, html("problem", explain(error)), status_of(visit, *values), gr.skip()
        finally:
            visit.is_training = False
        return visit, "", status_of(visit, *values), YOURS


def _reading_controls(form: Form) -> list[Any]:
    return [
        gr.Radio(list(DOCUMENT_KINDS), value=form.sample_by, label=LABELS["sample_by"]),
        gr.Textbox(form.text_column, label=LABELS["text_column"], info="In JSON or CSV", max_lines=1),
        gr.Checkbox(form.skips_bad_records, label=LABELS["on_bad_record"]),
    ]


def _vocabulary_controls(form: Form) -> list[Any]:
    sizes = f"From {MIN_VOCAB_SIZE:,} to {MAX_VOCAB_SIZE:,} ids"
    return [
        gr.Number(form.vocab_size, label=LABELS["vocab_size"], info=sizes),  # a slider would change it in silence
        gr.Radio(PATTERNS, value=form.pre_tokenizer, label=LABELS["pre_tokenizer"]),
        gr.Checkbox(form.individual_digits, label=LABELS["individual_digits"]),
        gr.Textbox(form.special_tokens, label=LABELS["special_tokens"], info="With spaces between", max_lines=1),
    ]


def restore(visit: Visit) -> list[Any]:
    """Return the file and the settings of the last result, for a page that was reloaded."""
    settings = visit.trained.form if visit.trained else [gr.skip()] * len(Form())
    return [html("received", visit.corpus), *settings]


def receive(visit: Visit, sent: gr.EventData) -> tuple[Visit, str, str]:
    """Take in an upload. upload.js sends its name and size, and its path in the server's cache if it got there."""
    visit.corpus = None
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


def result_of(visit: Visit) -> tuple[str, gr.Timer]:
    """Return the result, and a timer that waits for a training that was begun before a reload."""
    if visit.is_training:
        return html("loading", "Still training") + html("result", visit.trained), gr.Timer(active=True)
    return html("result", visit.trained), gr.Timer(active=False)


def status_of(visit: Visit, *values: Any) -> str:
    """Return what the result was made from, and whether that is still what the form says."""
    trained = visit.trained
    if trained is None:
        return ""
    has_other_file = visit.corpus is None or visit.corpus.id != trained.corpus_id
    return html("status", trained, has_other_file=has_other_file, has_other_settings=Form(*values) != trained.form)


def build(shelf: Shelf) -> gr.Blocks:
    with gr.Blocks(title="tokenmill playground", analytics_enabled=False, delete_cache=(KEPT_SECONDS,) * 2) as page:
        visit = gr.State(Visit())  # each session gets a copy
        key = gr.Textbox(visible=False)
        gr.Markdown("# tokenmill playground\nSee how tokenizers cut your text, or train one of your own.")
        with gr.Tab("Compare"):
            compare = CompareTab(shelf)
        with gr.Tab("Train"):
            train = TrainTab(shelf)
        arrived = page.load(resume, [key, visit], [visit], js=script("key.js"), queue=False)
        compare.listen(visit, [page.load, train.result.change])
        train.listen(visit, arrived, *compare.pickers)
    return page.queue(max_size=MAX_WAITING, api_open=False)
