"""Start the playground. It listens on loopback, unless GRADIO_SERVER_NAME says otherwise, as it does on a Space."""

import argparse
import os
import re
import shutil
import signal
import tempfile
from pathlib import Path
from typing import Any

from ..errors import TokenmillError
from .wording import MAX_SESSIONS, MAX_UPLOAD_BYTES, STYLE_SHEETS

PUBLISHED = (
    *("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"),
    *("EleutherAI/pythia-70m", "FacebookAI/xlm-roberta-base", "google-bert/bert-base-uncased", "google-t5/t5-small"),
)
CARRIED_FOLDER = "tokenizers-offered"  # in a Space; a folder named `tokenizers` would hide the library
_FILE_ROUTES = re.compile(r"/(gradio_api/)?(file[=/]|proxy=)")


def _serving_no_files(app: Any) -> Any:
    """Wrap an app so that it refuses the routes on which Gradio serves any upload to whoever has its path."""
    from starlette.responses import PlainTextResponse

    async def serve(scope: dict[str, Any], receive: Any, send: Any) -> None:
        is_for_a_file = scope["type"] == "http" and _FILE_ROUTES.search(scope["path"])
        await (PlainTextResponse("No files are served.", 403) if is_for_a_file else app)(scope, receive, send)

    return serve


def main(home: Path) -> None:
    """Parse the command line and serve until stopped. `home` is the folder of app.py."""
    parser = argparse.ArgumentParser(description="Compare tokenizers, and train one, in a browser.")
    parser.add_argument("tokenizers", nargs="*", help="folders or Hub ids to offer, before some published ones")
    parser.add_argument("--port", type=int, help="(default: the first free one from 7860)")
    given = parser.parse_args()
    cache = tempfile.mkdtemp(prefix="tokenmill-uploads-")
    os.environ.update(GRADIO_ANALYTICS_ENABLED="False", GRADIO_TEMP_DIR=cache, HF_HUB_DISABLE_TELEMETRY="1")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that visitors' files are deleted then too
    try:
        _serve([*given.tokenizers, *map(str, sorted(home.glob(f"{CARRIED_FOLDER}/*")))], given.port)
    except (TokenmillError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    finally:
        shutil.rmtree(cache, ignore_errors=True)


def _serve(own: list[str], port: int | None) -> None:
    try:
        import gradio as gr
    except ImportError:
        raise TokenmillError("The playground needs Gradio. In tokenmill's folder, run: pip install '.[demo]'") from None
    from starlette.middleware import Middleware

    from .train_tab import build
    from .visits import Shelf

    shelf = Shelf(list(dict.fromkeys([*own, *PUBLISHED])))
    for label in shelf.labels[: len(set(own))]:
        shelf.get(label, wait=None)  # so that a wrong name stops the start
    build(shelf).launch(
        server_port=port,
        share=False,
        max_file_size=MAX_UPLOAD_BYTES,
        state_session_capacity=MAX_SESSIONS,
        app_kwargs={"middleware": [Middleware(_serving_no_files)]},
        theme=gr.themes.Default(primary_hue="blue", font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        css_paths=STYLE_SHEETS,
        footer_links=[],
        run_history=False,
        enable_monitoring=False,
        ssr_mode=False,
    )
