"""Conversations to ids and masks. A token is learned if any of its text is."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..cores import return_freed_memory
from ..corpus.conversations import Conversation, conversation_of, decode_conversation, stored_form
from ..corpus.fields import UnreadableError
from ..errors import Setting, TokenmillError
from ..kernels.masks import Aligner
from ..kernels.ragged import Array, Ragged, offsets_of
from ..tokenizer.alphabet import to_bytes
from ..tokenizer.files import TokenizerFiles
from ..tokenizer.reference import library_errors
from ..tokenizer.tokenizer import Tokenizer
from .literals import LiteralEncoder
from .marks import UncertainError
from .rendering import Rendered, Renderer
from .spec import Chat, LossOn
from .template import RefusedError, find_template

UNCERTAIN_REMEDY = (
    Setting("chat_template", clause="with {% generation %} and {% endgeneration %} around what is learned"),
    Setting("loss_on", "all"),
)
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Encoded(NamedTuple):
    texts: Ragged
    ids: Ragged
    mask: Ragged  # a byte for each id
    literals: Array  # how many special tokens each conversation has as text


def encode_conversation(
    tokenizer: Tokenizer,
    messages: Sequence[dict[str, Any]],
    *,
    tools: Any = None,
    chat_template: str | None = None,
    loss_on: LossOn = "assistant",
) -> tuple[list[int], list[bool]]:
    """The ids and the mask of one conversation. `chat_template` is Jinja. Bad input raises `TokenmillError`."""
    files = TokenizerFiles(tokenizer.name, None, tokenizer.copy_files(chat_template=chat_template))
    encoder = ChatEncoder(tokenizer, Chat(template=find_template(files), loss_on=loss_on))
    try:
        stored = stored_form(conversation_of({"messages": messages or []}, tools), "strict")
        ids, mask = encoder.by_reference(encoder.render(decode_conversation(stored)))
    except (UnreadableError, RefusedError) as error:
        problem, *remedy = error.args
        raise TokenmillError(f"{problem[0].upper()}{problem[1:]}", *remedy or ["Mend it"]) from None
    except UncertainError as error:
        raise TokenmillError(f"The loss mask cannot be found with certainty: {error}", UNCERTAIN_REMEDY) from None
    return ids.tolist(), mask.astype(np.bool_).tolist()


def ends_its_turns(chat: Chat, tokenizer: Tokenizer) -> bool:
    """False if nothing is learned after a plain answer."""
    added = [token["content"] for token in tokenizer.config["added_tokens"]]
    messages = [{"role": role, "content": role.upper()} for role in ("user", "assistant", "user")]
    try:
        rendered = Renderer(chat, chat.template.default, added, []).render(Conversation(messages))
    except (RefusedError, UncertainError):  # real conversations will tell
        return True
    return not rendered.text[: rendered.edges[-1]].endswith("ASSISTANT")


class ChatEncoder:
    """Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, chat: Chat) -> None:
        self._tokenizer = tokenizer
        self._chat = chat
        self.parser = tokenizer.special_token_parser  # it encodes a template's output
        self._added = {token["id"]: token for token in self.parser.config["added_tokens"]}
        added = [token["content"] for token in self._added.values()]
        literal = [] if tokenizer.parse_special_tokens else self.parser.special_tokens
        self._renderer = Renderer(chat, chat.template.default, added, literal)
        tool_use = chat.template.tool_use
        self._tool_renderer = Renderer(chat, tool_use, added, literal) if tool_use else self._renderer

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatEncoder, (self._tokenizer, self._chat)

    def render(self, conversation: Conversation) -> Rendered:
        """Raises `RefusedError` or `UncertainError`."""
        rendered = (self._tool_renderer if conversation.tools else self._renderer).render(conversation)
        if rendered.edges[::2] == rendered.edges[1::2]:
            raise RefusedError("the chat template leaves nothing of the conversation to learn")
        return rendered

    def encode(self, conversations: list[Rendered]) -> Encoded:
        texts = Ragged.from_bytes([each.text.encode(errors="replace") for each in conversations])
        ids = self.parser.encode_documents(texts)
        edge_counts = np.array([len(each.edges) for each in conversations], np.int64)
        edges = np.array([edge for each in conversations for edge in each.edges], np.int64)
        mask, is_aligned = self._aligner.mask(ids, texts, Ragged(edges, offsets_of(edge_counts)))
        literals = np.array([len(each.literals) for each in conversations], np.int64)
        others = np.flatnonzero(~is_aligned | (literals > 0)).tolist()
        if not others:
            return Encoded(texts, ids, mask, literals)
        id_rows = [ids[row] for row in range(len(ids))]
        mask_rows = [mask[row] for row in range(len(ids))]
        for row in others:
            id_rows[row], mask_rows[row] = self.by_reference(conversations[row])
        offsets = offsets_of(np.array(list(map(len, id_rows))))
        return Encoded(
            texts, Ragged(np.concatenate(id_rows), offsets), Ragged(np.concatenate(mask_rows), offsets), literals
        )

    def by_reference(self, rendered: Rendered) -> tuple[Array, Array]:
        """Ids and mask from the `tokenizers` library and its offsets, for tokens that do not spell the text."""
        text = rendered.text
        with library_errors(f"{self.parser.name} cannot encode this text", "Use another tokenizer."):
            encoding = self.parser.reference.encode(text, add_special_tokens=False)
            ids, offsets = encoding.ids, encoding.offsets
            if rendered.literals:
                ids, offsets = self._literal_encoder.encode(text, encoding, rendered.literals)
        for place, token_id in enumerate(ids):
            if token_id in self._added:  # the white space that it swallows is not its own
                token = self._added[token_id]["content"]
                if (start := text.find(token, *offsets[place])) >= 0:
                    offsets[place] = (start, start + len(token))
        starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
        edges = np.array(rendered.edges, np.int64).reshape(-1, 2)
        edges = edges[edges[:, 0] < edges[:, 1]]
        following = np.append(edges[:, 0], len(text) + 1)[edges[:, 1].searchsorted(starts, "right")]
        return np.array(ids, self.parser.dtype), (following < np.maximum(ends, starts + 1)).astype(np.uint8)

    @cached_property
    def _literal_encoder(self) -> LiteralEncoder:
        return LiteralEncoder(self.parser)

    @cached_property
    def _aligner(self) -> Aligner:
        spellings = [b""] * self.parser.vocab_size
        spell = to_bytes if self.parser.is_byte_level else _spell_characters
        for token, token_id in self.parser.vocab.items():
            spellings[token_id] = token.encode() if token_id in self._added else spell(token) or b""
        left, right = ([each for each, token in self._added.items() if token[side]] for side in ("lstrip", "rstrip"))
        aligner = Aligner(spellings, strips_left=left, strips_right=right)
        return_freed_memory()  # this is the last of a worker's tables
        return aligner


def _spell_characters(token: str) -> bytes:
    """A token of a SentencePiece vocabulary."""
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
