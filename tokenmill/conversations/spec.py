"""These settings decide a conversation's ids and mask, beside the tokenizer. They need no Jinja to be imported."""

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
