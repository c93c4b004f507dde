"""These modules turn a conversation into ids and a loss mask, or refuse it if the template would lose some of it.

`template.py` runs a chat template. `marks.py` finds the messages in its output, and what is missing there. `turns.py`
finds where each answer starts and ends. `rendering.py` puts those together, and `chat_encoder.py` makes ids of that.
The settings are here, so that a job with no conversations imports no Jinja.
"""

from typing import Literal

from ..storage.fingerprints import Spec

LossOn = Literal["assistant", "each_assistant", "last_assistant", "all"]


class Chat(Spec, frozen=True, kw_only=True):
    """This holds a tokenizer's chat template, and which of its output is learned."""

    template: str  # Jinja
    tool_template: str | None = None  # takes its place for conversations with tools
    special_tokens: dict[str, str] = {}  # noqa: RUF012  # the template's variables: {"bos_token": "<s>", ...}
    loss_on: LossOn = "assistant"
    # To validate the files of releases that gave a template each record as it stood, and checked nothing that came out.
    verbatim: bool = False
