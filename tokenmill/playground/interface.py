"""The playground's page."""

import gradio as gr

from . import limits
from .compare_tab import CompareTab
from .markup import script
from .shelf import Shelf
from .train_tab import TrainTab
from .visit import Visit, resume


def build(shelf: Shelf) -> gr.Blocks:
    kept = limits.KEPT_SECONDS
    with gr.Blocks(title="tokenmill playground", analytics_enabled=False, delete_cache=(kept, kept)) as page:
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
    return page.queue(max_size=limits.MAX_WAITING, api_open=False)
