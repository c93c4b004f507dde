"""What decides a conversation's ids and mask, beside the tokenizer."""

from typing import Literal

from ..storage.spec import Spec

LossOn = Literal["assistant", "last_assistant", "all"]


class ChatTemplate(Spec, frozen=True, kw_only=True):
    default: str  # Jinja
    tool_use: str | None = None  # takes its place for conversations with tools
    special_tokens: dict[str, str] = {}  # noqa: RUF012  # the template's variables: {"bos_token": "<s>", ...}


class Chat(Spec, frozen=True, kw_only=True):
    template: ChatTemplate
    loss_on: LossOn
