"""The playground's page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from ..errors import TokenmillError
from ..report.page import templates
from . import visit as limits
from .visit import YOURS, Visit, cut, shared_tokenizer

EXAMPLE = 'Tokenizers aren\'t magic: 1234567 naïve cafés, 東京, नमस्ते\n\ndef greet(name):\n    return f"Hello, {name}!"'
PATTERNS = [("GPT-2", "gpt2"), ("cl100k (GPT-4)", "cl100k"), ("o200k (GPT-4o)", "o200k")]
LIMITS = (
    f"Limits: one file of up to {limits.MAX_UPLOAD_MB} MB ({', '.join(limits.FILE_TYPES)}), up to "
    f"{limits.MAX_VOCAB_SIZE:,} ids, and {limits.MAX_JOBS} training job at a time. {limits.HELD_OUT:.0%} of the "
    "documents are held out for the report. Your files are deleted within an hour of your leaving."
)


def _html(macro: str, *args: object) -> str:
    """Gradio reads some characters of a value as template syntax, so those become references too."""
    html = str(getattr(templates().get_template("playground.html").module, macro)(*args))
    return html.translate({ord(char): f"&#{ord(char)};" for char in "${}`\\"})


def _labels(names: Sequence[str]) -> dict[str, str]:
    """A visitor chooses by label, and so never sees or names a path."""
    labels: dict[str, str] = {}
    for name in names:
        path = Path(name).resolve()
        label = (path.parent if path.name == "tokenizer.json" else path).name if path.exists() else name
        labels[f"{label} ({len(labels) + 1})" if label in (*labels, YOURS) else label] = name
    return labels


def _loads(name: str) -> bool:
    try:
        return bool(shared_tokenizer(name))
    except TokenmillError:
        return False


def build(tokenizers: Sequence[str]) -> gr.Blocks:
    offered = _labels(tokenizers)
    choices = [*offered, YOURS]

    def show(text: str, label: str, visit: Visit | None) -> str:
        try:
            tokenizer = (visit and visit.tokenizer) if label == YOURS else shared_tokenizer(offered[label])
        except TokenmillError:
            return _html("problem", f"{label} could not be loaded here. Choose another, or train your own.")
        if not tokenizer:
            return _html("note", "Train one in the other tab, and it appears here.")
        try:
            pieces = cut(text or "", tokenizer)
        except TokenmillError as error:
            return _html("problem", str(error))
        return _html("tokens", pieces, len((text or "").encode(errors="replace")), tokenizer.vocab_size)

    def compare(text: str, left: str, right: str, visit: Visit | None) -> tuple[str, str]:
        return show(text, left, visit), show(text, right, visit)

    def receive(path: str | None, visit: Visit | None) -> tuple[Visit, str]:
        visit = visit or Visit()
        try:
            visit.receive(Path(path or "none"))
        except TokenmillError as error:
            return visit, _html("problem", str(error))
        assert visit.corpus
        return visit, _html("note", f"{visit.corpus.name}, {visit.corpus.stat().st_size / 1e6:.2f} MB")

    def train(visit: Visit | None, beside: str, special: str, *values: Any) -> tuple[str, Any]:
        names = ("vocab_size", "pre_tokenizer", "individual_digits", "sample_by", "text_column")
        # The report compares with the tokenizer on the left, unless its name is a path of this server.
        other = beside if offered.get(beside) == beside and _loads(beside) else None
        try:
            options = dict(zip(names, values, strict=True))
            report, address = (visit or Visit()).train(
                special_tokens=(special or "").split(), compare_with=other, **options
            )
        except TokenmillError as error:
            return _html("problem", str(error)), gr.skip()
        return _html("result", report, address), YOURS

    kept = limits.KEPT_SECONDS
    with gr.Blocks(title="tokenmill playground", analytics_enabled=False, delete_cache=(kept, kept)) as page:
        state = gr.State(delete_callback=lambda visit: visit and visit.leave())
        gr.Markdown("# tokenmill playground\nSee how tokenizers cut your text, or train one of your own.")
        with gr.Tab("Compare"):
            text = gr.Textbox(EXAMPLE, label="Text", lines=4, max_lines=12, max_length=limits.MAX_TEXT_CHARS)
            pickers = []
            panels = []
            with gr.Row():
                for side, label in zip(("left", "right"), choices, strict=False):
                    with gr.Column():
                        pickers.append(gr.Dropdown(choices, value=label, label=f"Tokenizer on the {side}"))
                        panels.append(gr.HTML(elem_id=side, container=True, padding=True))
        with gr.Tab("Train"):
            with gr.Row():
                with gr.Column():
                    upload = gr.UploadButton("Upload a corpus", file_types=list(limits.FILE_TYPES))
                    received = gr.HTML(_html("note", LIMITS), elem_id="received")
                    sample_by = gr.Radio(
                        ["paragraph", "line"], value="paragraph", label="A document in plain text is a"
                    )
                    column = gr.Textbox("text", label="Text column, in JSON or CSV", max_lines=1)
                with gr.Column():
                    size = gr.Slider(512, limits.MAX_VOCAB_SIZE, 4096, step=1, precision=0, label="Vocabulary size")
                    pattern = gr.Radio(PATTERNS, value="cl100k", label="Split pattern")
                    digits = gr.Checkbox(label="Every digit on its own")
                    special = gr.Textbox("<|endoftext|>", label="Special tokens, with spaces between", max_lines=1)
            start = gr.Button("Train the tokenizer", variant="primary")
            result = gr.HTML(elem_id="result", min_height=80, padding=False)
        gr.on(
            [page.load, text.change, *(picker.change for picker in pickers), result.change],
            compare,
            [text, *pickers, state],
            list(panels),
            show_progress="hidden",
            trigger_mode="always_last",
            concurrency_limit=4,
        )
        upload.upload(receive, [upload, state], [state, received], concurrency_limit=4)
        settings = [state, pickers[0], special, size, pattern, digits, sample_by, column]
        start.click(train, settings, [result, pickers[1]], concurrency_limit=limits.MAX_JOBS, show_progress_on=result)
    _refuse_addresses(upload)
    return page.queue(max_size=limits.MAX_WAITING, api_open=False)


def _refuse_addresses(upload: Any) -> None:
    """Given a web address for an upload, Gradio would fetch it, whatever its size."""
    usual = upload.async_move_resource_to_block_cache

    async def only_uploads(path: object) -> Any:
        if "://" in str(path):
            raise gr.Error("Upload the file itself.")
        return await usual(path)

    upload.async_move_resource_to_block_cache = only_uploads
