"""Turn rendered conversations into ids and masks. A token is learned if any of its text is."""

import bisect
import itertools
import secrets
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from ..cores import return_freed_memory
from ..corpus.conversations import Conversation, decode_conversation
from ..corpus.extraction import Extractor
from ..corpus.fields import USUAL_MESSAGES_NAMES, UnreadableError
from ..corpus.source import Reading
from ..errors import Setting, TokenmillError
from ..kernels.decode import STRIPS_LEFT, STRIPS_RIGHT, Spellings
from ..kernels.encode import encode_words
from ..kernels.ragged import Array, Ragged, offsets_of
from ..tokenizer.backend import Backend
from ..tokenizer.files import TokenizerFiles
from ..tokenizer.reference import library_errors, load_model, sharing_model, without_tokens
from ..tokenizer.steps import AddedTokens, Pieces, PreTokenizer, Step
from . import Chat
from .marks import UncertainError
from .rendering import Rendered, make_renderers
from .template import COMPLETION_TEMPLATE, RefusedError, find_chat, template_sources

UNCERTAIN_REMEDY = (
    Setting("chat_template", clause="with {% generation %} and {% endgeneration %} around what is learned"),
    Setting("loss_on", "all"),
)
_SECRET = f"{secrets.randbelow(10**18):018d}"
_BREAK = 0xFF  # which UTF-8 never holds
_COLUMN_PAIRS = (("prompt", "completion"), ("instruction", "output"), ("instruction", "response"))


def completion_template(tokenizer: Backend, prepend_bos: bool | None = None) -> str | None:
    """Return the template for prompts and completions if the tokenizer has none of its own, or else None.

    By default it starts with BOS where the tokenizer's post-processor would.
    """
    if template_sources(tokenizer.files):
        return None
    return "{{ bos_token }}" * (tokenizer.adds_bos if prepend_bos is None else prepend_bos) + COMPLETION_TEMPLATE


def encode_record(tokenizer: Backend, record: Mapping[str, Any]) -> tuple[list[int], list[bool]]:
    """Return the ids and the mask that encoding gives a record whose fields have the usual names.

    Bad input raises `TokenmillError`.
    """
    column = next((name for name in USUAL_MESSAGES_NAMES if record.get(name)), None)
    prompt, completion = next((pair for pair in _COLUMN_PAIRS if not column and record.keys() >= {*pair}), (None, None))
    if not column and not prompt:
        raise TokenmillError("The conversation has no messages", 'Give it "messages", or "prompt" and "completion"')
    template = completion_template(tokenizer) if prompt else None
    files = TokenizerFiles(tokenizer.name, None, tokenizer.copy_files(chat_template=template))
    encoder = ChatEncoder(tokenizer, find_chat(files))
    try:
        reading = Reading(messages_column=column, prompt_column=prompt, completion_column=completion)
        stored, _ = Extractor(reading).take(record)
        if not stored:
            raise UnreadableError("the conversation is empty")
        ids, mask = encoder.by_reference(encoder.render(decode_conversation(stored))[0])
    except (UnreadableError, RefusedError) as error:
        problem, *remedy = error.args
        raise TokenmillError(f"{problem[0].upper()}{problem[1:]}", *remedy or ["Mend it"]) from None
    except UncertainError as error:
        raise TokenmillError(f"The loss mask cannot be found with certainty: {error}", UNCERTAIN_REMEDY) from None
    return ids.tolist(), mask.astype(np.bool_).tolist()


class _RemoveBreaks(Step, frozen=True):
    """This step removes the bytes that kept a message's special tokens from being cut out by the step before it."""

    def apply(self, pieces: Pieces) -> Pieces:
        texts = pieces.texts
        breaks = np.flatnonzero(texts.values == _BREAK)
        offsets = texts.offsets - breaks.searchsorted(texts.offsets)
        return pieces._replace(texts=Ragged(np.delete(texts.values, breaks), offsets))


class ChatEncoder:
    """This renders and encodes conversations for one tokenizer and template. Threads may share it."""

    def __init__(self, tokenizer: Backend, chat: Chat) -> None:
        self._tokenizer = tokenizer
        self.chat = chat
        self.parser = tokenizer.special_token_parser  # it encodes a template's output
        self._added = {token["id"]: token for token in self.parser.config["added_tokens"]}
        self._specials = {token_id: token for token_id, token in self._added.items() if token["special"]}
        added = [token["content"] for token in self._added.values()]
        literal = [] if tokenizer.parse_special_tokens else self.parser.special_tokens
        self._renderers = make_renderers(chat, added, literal, tokenizer.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatEncoder, (self._tokenizer, self.chat)

    def render(self, conversation: Conversation) -> list[Rendered]:
        """Return a conversation's documents, of which there is one unless the loss is on `each_assistant`."""
        return self._renderers[bool(conversation.tools)].render(conversation)

    def encode(self, documents: list[Rendered]) -> dict[str, Any]:
        """Return a batch's columns: `text`, `ids`, `mask`, and as `literals` the count of quoted special tokens."""
        texts = Ragged.from_bytes([each.text.encode(errors="replace") for each in documents])
        literals = np.array([len(each.literals) for each in documents], np.int64)
        is_done = literals == 0
        if not is_done.all() and self._literal_steps and not self.parser.is_small_work(encode_words, len(texts.values)):
            pieces = self._literal_steps.apply(Ragged.from_bytes(list(map(_with_breaks, documents))))
            model = self.parser if self.parser.is_byte_level else self._tokenizer  # whose merges make no special token
            ids = pieces.join(model.bpe.encode(pieces.texts, pieces.first_pieces))
            is_done[:] = True
        else:
            ids = self.parser.encode_documents(texts)
        edge_counts = np.array([len(each.edges) for each in documents], np.int64)
        edges = np.array([edge for each in documents for edge in each.edges], np.int64)
        spellings, strips = self._spellings
        mask, is_aligned = spellings.mask(ids, texts, Ragged(edges, offsets_of(edge_counts)), strips)
        if others := np.flatnonzero(~(is_aligned & is_done)).tolist():
            id_rows = [ids[row] for row in range(len(ids))]
            mask_rows = [mask[row] for row in range(len(ids))]
            for row in others:
                id_rows[row], mask_rows[row] = self.by_reference(documents[row])
            offsets = offsets_of(np.array(list(map(len, id_rows))))
            ids, mask = Ragged(np.concatenate(id_rows), offsets), Ragged(np.concatenate(mask_rows), offsets)
        return {"text": texts, "ids": ids, "mask": mask, "literals": literals}

    @cached_property
    def _literal_steps(self) -> PreTokenizer | None:
        """Return the kernels' steps for text with breaks, or None unless their first cuts out every special token."""
        steps = self.parser.pre_tokenizer
        if not steps or not steps.steps or not isinstance(first := steps.steps[0], AddedTokens):
            return None
        if self._specials.keys() - {token.id for token in first.tokens if len(token.text.decode()) > 1}:
            return None
        return PreTokenizer((first, _RemoveBreaks(), *steps.steps[1:]), steps.yields_bytes)

    def by_reference(self, rendered: Rendered) -> tuple[Array, Array]:
        """Return ids and mask from the `tokenizers` library and its offsets, for tokens that do not spell the text."""
        text = rendered.text
        with library_errors(f"{self.parser.name} cannot encode this text", "Use another tokenizer."):
            encoding = self.parser.reference.encode(text, add_special_tokens=False)
            ids, offsets = encoding.ids, encoding.offsets
            if rendered.literals:
                ids, offsets = self._with_aliases(text, encoding, rendered.literals)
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

    def _with_aliases(
        self, text: str, parsed: tokenizers.Encoding, literals: list[int]
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """Return ids and offsets where the `literals` stay text. `parsed` is the text with all its special tokens read.

        The others are replaced by aliases, which are added tokens with the same settings, in a reference that reads no
        special token. So the text around them is cut, stripped and prefixed exactly as it would have been.
        """
        reference, real_ids = self._alias_reference
        parts = []
        alias_ends = [0]  # in the text with aliases
        shifts = [0]  # how much longer that text is, from each of those on
        done = 0
        is_literal = set(literals).__contains__
        for token_id, (start, end) in zip(parsed.ids, parsed.offsets, strict=True):
            token = self._specials[token_id]["content"] if token_id in self._specials else ""
            start = text.find(token, start, end) if token else -1
            if start >= 0 and not is_literal(start):
                parts += [text[done:start], f"<{_SECRET}{token_id}>"]
                done = start + len(token)
                shifts.append(shifts[-1] + len(parts[-1]) - len(token))
                alias_ends.append(done + shifts[-1])
        encoding = reference.encode("".join([*parts, text[done:]]), add_special_tokens=False)
        tokens = zip(encoding.ids, encoding.tokens, strict=True)
        ids = [real_ids[token_id] if _SECRET in token else token_id for token_id, token in tokens]

        def in_text(at: int) -> int:
            return at - shifts[bisect.bisect_right(alias_ends, at) - 1]

        return ids, [(in_text(start), in_text(end)) for start, end in encoding.offsets]

    @cached_property
    def _alias_reference(self) -> tuple[tokenizers.Tokenizer, dict[Any, int]]:
        """Return the reference that has the aliases, and the special token's id for each one's."""
        parser = self.parser
        reference = sharing_model(parser.reference)
        settings = ("single_word", "lstrip", "rstrip", "normalized")
        aliases = {
            token_id: tokenizers.AddedToken(f"<{_SECRET}{token_id}>", **{name: token[name] for name in settings})
            for token_id, token in self._specials.items()
        }
        reference.add_tokens(list(aliases.values()))
        real_ids = {reference.token_to_id(alias.content): token_id for token_id, alias in aliases.items()}
        if not parser.is_byte_level:
            reference.model = load_model(without_tokens(parser.config["model"], parser.special_tokens))
        reference.encode_special_tokens = True
        return reference, real_ids

    @cached_property
    def _spellings(self) -> tuple[Spellings, Array]:
        """Return the bytes of each id, and its flags for the white space that it swallows."""
        spellings = self.parser.spellings()
        strips = np.zeros(len(spellings), np.uint8)
        for token_id, token in self._added.items():
            spellings[token_id] = token["content"].encode()
            strips[token_id] = STRIPS_LEFT * token["lstrip"] | STRIPS_RIGHT * token["rstrip"]
        tables = Spellings(spellings), strips
        return_freed_memory()  # these are the last of a worker's tables
        return tables


def _with_breaks(document: Rendered) -> bytes:
    """Return a document's UTF-8, with a break after the first character of each special token that stays text."""
    cuts = itertools.pairwise([0, *(start + 1 for start in document.literals), None])
    return bytes([_BREAK]).join([document.text[start:end].encode(errors="replace") for start, end in cuts])
