"""Render a conversation: its text, which of that is learned, and which special tokens in it are only quoted."""

import bisect
import contextlib
import functools
import itertools
import json
import operator
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jinja2
import msgspec

from ..corpus.conversations import REASONING_FIELDS, Conversation, decode_conversation
from ..errors import Setting
from ..kernels.ragged import Ragged
from . import Chat
from .marks import (
    FENCE,
    GENERATION_MARKS,
    PIECE,
    Layout,
    Marker,
    Place,
    UncertainError,
    any_of,
    find_losses,
    marked_tools,
    positions,
)
from .template import Program, RefusedError, plain_contents
from .turns import Turns, marked_edges

CACHED_SHAPES = 1 << 10
CACHED_SETTINGS = 16
_SCALARS = (str, int, float, type(None), jinja2.Undefined)
_BREAK = f"{FENCE}!"  # put inside a special token's text


class Rendered(NamedTuple):
    """This is one document of a conversation, before it is encoded."""

    text: str
    edges: list[int]  # where each learned stretch starts and ends, in characters
    literals: list[int]  # where the special tokens start that are only a message's text


class _Skeleton(NamedTuple):
    """A skeleton renders the conversations of one shape, if the template does no more than copy or trim their texts."""

    parts: list[str]  # gaps, and room for the pieces
    messages: list[int]  # each piece's
    edges: list[Place]
    stop: str  # the token that is added after the text
    # If the template looks into no message but to seek these texts or to trim, it need not run for other messages.
    sought: frozenset[str] | None
    trims: bool


def rendered_texts(chat: Chat, stored: Ragged) -> Ragged:
    """Return each stored conversation's text, by which duplicates are known. A refused one stays as it is."""
    renderers = _text_renderers(msgspec.json.encode(chat))
    texts = stored.to_bytes()
    for row, conversation in enumerate(map(decode_conversation, texts)):
        renderer = renderers[bool(conversation.tools)]
        try:
            parts = [renderer.program.render(document) for document, _ in renderer.documents(conversation)]
        except RefusedError:
            continue
        texts[row] = "".join(parts).encode(errors="replace")
    return Ragged.from_bytes(texts)


@functools.lru_cache(CACHED_SETTINGS)
def _text_renderers(chat: bytes) -> tuple["Renderer", "Renderer"]:
    return make_renderers(msgspec.json.decode(chat, type=Chat), [], [])


def make_renderers(
    chat: Chat, added: Sequence[str], literal: Sequence[str], tokenizer_name: str = ""
) -> tuple["Renderer", "Renderer"]:
    """Return the renderer for conversations without tools, and the one for those with them."""
    plain = Renderer(chat, chat.template, added, literal, tokenizer_name)
    return plain, Renderer(chat, chat.tool_template, added, literal, tokenizer_name) if chat.tool_template else plain


class Renderer:
    """A renderer runs one template. Of the `added` tokens, the `literal` ones stay text inside a message."""

    def __init__(
        self, chat: Chat, source: str, added: Sequence[str], literal: Sequence[str], tokenizer_name: str
    ) -> None:
        self.program = Program(source, chat.special_tokens)
        self._chat = chat
        self._watched = functools.cache(functools.partial(Program, source, chat.special_tokens, is_watched=True))
        self._special = re.compile(any_of(literal))
        self._first_characters = {token[0] for token in literal}
        self._special_in_json = re.compile(any_of(json.dumps(token, ensure_ascii=False)[1:-1] for token in literal))
        self._markers = [Marker(self.program.sought, marks_calls=marks_calls) for marks_calls in (True, False)]
        self._turns = functools.lru_cache(CACHED_SETTINGS)(
            functools.partial(Turns, self.program, tokenizer_name, added)
        )
        self._skeleton = functools.lru_cache(CACHED_SHAPES)(self._make_skeleton)

    def documents(self, conversation: Conversation) -> Iterator[tuple[Conversation, int]]:
        """Yield what the template is given for each document, and the first message that no earlier document had."""
        if not self._chat.verbatim:
            conversation = self.program.adapt(conversation)
        if self._chat.loss_on != "each_assistant":
            yield conversation, 0
            return
        for before, turn in itertools.pairwise([-1, *conversation.learned()]):
            yield msgspec.structs.replace(conversation, messages=conversation.messages[: turn + 1]), before + 1

    def render(self, conversation: Conversation) -> list[Rendered]:
        """Return a conversation's documents. Raise `RefusedError`, `UncertainError` or `TokenmillError`."""
        documents = [
            self._by_skeleton(document) or self._by_marks(document, first)
            for document, first in self.documents(conversation)
        ]
        if any(each.edges[::2] == each.edges[1::2] for each in documents):
            raise RefusedError("the chat template leaves nothing of the conversation to learn")
        return documents

    def _by_skeleton(self, conversation: Conversation) -> Rendered | None:
        """Render a conversation that is only roles and texts, as most are, with no marks. Return None for any other."""
        messages = conversation.messages
        contents = plain_contents(messages)
        if conversation.tools or not contents:
            return None
        variables = msgspec.json.encode(conversation.variables)
        roles = tuple(map(operator.itemgetter("role"), messages))
        skeleton = self._skeleton(roles, tuple(conversation.unlearned), variables)
        if skeleton is None:
            return None
        parts = skeleton.parts.copy()
        parts[1::2] = pieces = list(map(contents.__getitem__, skeleton.messages))
        said = "".join(pieces)
        text = "".join(parts)
        is_certain = skeleton.sought is not None and all(contents) and len(pieces) >= len(contents)
        if skeleton.trims:
            is_certain = is_certain and list(map(str.strip, contents)) == contents
        if not is_certain or any(map(said.__contains__, skeleton.sought or ())):
            copied, text = text, self.program.render(conversation)
            if copied != text:
                parts[1::2] = map(str.strip, pieces)
                if "".join(parts) != text:
                    return None
        literals = []
        if self._has_special(said):
            if any(sought in said for sought in self.program.sought):  # the template may read it as markup
                return None
            literals = self._literals(parts, text, set())
        return Rendered(text + skeleton.stop, positions(parts, skeleton.edges), literals)

    def _has_special(self, text: str) -> bool:
        return any(map(text.__contains__, self._first_characters)) and self._special.search(text) is not None

    def _make_skeleton(self, roles: tuple[str, ...], unlearned: tuple[int, ...], variables: bytes) -> _Skeleton | None:
        if self._special_in_json.search(variables.decode()):
            return None
        messages = [{"role": role, "content": "x"} for role in roles]
        conversation = Conversation(messages, None, msgspec.json.decode(variables), list(unlearned))
        try:
            marked, layout = self._lay_out(conversation, self._markers[0])
            self._require_whole(layout, marked, 0)
            edges, stop = self._edges(layout, marked, conversation, self._markers[0])
        except (RefusedError, UncertainError):
            return None
        messages_of_pieces = [piece.message for piece in layout.pieces]
        return _Skeleton(list(map(sys.intern, layout.parts)), messages_of_pieces, edges, stop, *self._uses(marked))

    def _uses(self, marked: Conversation) -> tuple[frozenset[str] | None, bool]:
        """Return what the template seeks in these messages, or None if it does more; and whether it trims."""
        uses: set[str] = set()
        sought: set[str] = set()

        def watch(value: Any, use: str, text: Any) -> Any:
            if isinstance(value, str) and FENCE in value:
                is_plain_search = use == "seek" and PIECE.fullmatch(value) and value.count(FENCE) == 2
                sought.update([text] if is_plain_search and isinstance(text, str) and text else [])
                uses.add(use if is_plain_search or use in ("trim", "print") else "read")
            elif use == "escape" or not (isinstance(value, _SCALARS) or use == "index"):
                is_key_search = use == "seek" and isinstance(value, dict)
                is_plain = isinstance(value, list | tuple | dict) and FENCE not in repr(value)
                uses.add("print" if is_key_search or is_plain else "read")
            return value

        try:
            self._watched().render(
                msgspec.structs.replace(marked, variables=marked.variables | {"tokenmill_watch": watch})
            )
        except RefusedError:
            return None, True
        return None if "read" in uses else frozenset(sought), "trim" in uses

    def _by_marks(self, conversation: Conversation, first: int) -> Rendered:
        """Render with ever fewer marks, until they change nothing. With none, each turn must extend the text."""
        text = self.program.render(conversation)
        for marker in (*self._markers, None):
            try:
                marked, layout = self._lay_out(conversation, marker)
            except RefusedError:
                continue
            if "".join(layout.parts) != text:
                continue
            self._require_whole(layout, marked, first)
            try:
                edges, stop = self._edges(layout, marked, conversation, marker)
            except UncertainError as doubt:
                if marker:  # fewer marks would only hide what is wrong
                    raise
                raise UncertainError(f"the template reworks the messages' text, and {doubt}") from None
            literals = []
            is_in_record = self._special_in_json.search(msgspec.json.encode(conversation).decode())
            if is_in_record or self._has_special("".join(layout.texts)):  # two pieces may join up into one
                literals = self._literals(layout.parts, text, self._breaks(conversation, text))
            return Rendered(text + stop, positions(layout.parts, edges), literals)
        raise UncertainError("the template reworks its generation blocks")

    def _lay_out(self, conversation: Conversation, marker: Marker | None) -> tuple[Conversation, Layout]:
        """Return the conversation with marks, and what the template makes of it."""
        if marker:
            messages = [marker.mark(message, place) for place, message in enumerate(conversation.messages)]
            tools = conversation.tools
            if tools and marker.marks_calls and not self._chat.verbatim:
                tools = marked_tools(tools)
            conversation = msgspec.structs.replace(conversation, messages=messages, tools=tools)
        return conversation, Layout(self.program.render(conversation, marks=GENERATION_MARKS))

    def _wanted(self, conversation: Conversation) -> list[int]:
        return conversation.learned()[0 if self._chat.loss_on in ("assistant", "all") else -1 :]

    def _require_whole(self, layout: Layout, marked: Conversation, first: int) -> None:
        """Refuse a conversation of which the template leaves something out, from message `first` on.

        A turn that is only context may go without its reasoning, since that is how the model will meet it.
        """
        for place, field in () if self._chat.verbatim else find_losses(layout, marked, first):
            remedies = [Setting("chat_template", clause="with one that prints it")]
            if place is None:
                dropping = Setting("drop_fields", field, "to leave them out")
                raise RefusedError(f'the chat template leaves out "{field}", or a part of them', dropping, *remedies)
            message = marked.messages[place]
            if field in REASONING_FIELDS and message["role"] == "assistant" and place not in self._wanted(marked):
                continue
            is_field = field != "content" or "tool_calls" in message
            if is_field or message["role"] not in ("user", "assistant"):
                remedies.insert(0, Setting("drop_fields", field if is_field else message["role"], "to leave it out"))
            if self._chat.loss_on != "each_assistant" and place < len(marked.messages) - 1:
                so_far = msgspec.structs.replace(marked, messages=marked.messages[: place + 1])
                with contextlib.suppress(RefusedError):
                    if (place, field) not in find_losses(Layout(self.program.render(so_far)), so_far, place):
                        remedies.insert(0, Setting("loss_on", "each_assistant", "to make a document of each answer"))
            problem = (
                f'the chat template leaves out "{field}" of message {place + 1} ({message["role"]}), or a part of it'
            )
            raise RefusedError(problem, *remedies)

    def _edges(
        self, layout: Layout, marked: Conversation, plain: Conversation, marker: Marker | None
    ) -> tuple[list[Place], str]:
        """Return where each learned stretch starts and ends, and any stop token that must be added after the text."""
        if self._chat.loss_on == "all":
            return [(0, 0), (len(layout.pieces), len(layout.gaps[-1]))], ""
        turns = self._turns(msgspec.json.encode(plain.variables), bool(plain.tools))
        wanted = self._wanted(plain)
        edges: list[Place] = []
        if self.program.has_generation_marks:
            answers = [place for place, message in enumerate(plain.messages) if message["role"] == "assistant"]
            edges = marked_edges(layout, answers, wanted)
        else:
            shapes = list(map(marker.shape_of, plain.messages)) if marker else []
            for turn in wanted:
                try:
                    start, end = turns.edges(layout, marked, shapes, turn)
                    if edges and start < edges[-1]:
                        raise UncertainError("its turn starts before the one before it has ended")
                except UncertainError as doubt:
                    raise UncertainError(f"for message {turn + 1}, {doubt}") from None
                edges += [start, end]
        return (edges, "") if self._chat.verbatim else self._with_stops(edges, layout, plain, turns)

    def _with_stops(
        self, edges: list[Place], layout: Layout, conversation: Conversation, turns: Turns
    ) -> tuple[list[Place], str]:
        """Make each turn end with its stop token, as `Turns.with_stop` does."""
        wanted = self._wanted(conversation)
        stop = ""
        for at in range(0, len(edges), 2):
            (first_gap, start), (gap, end), *following = edges[at : at + 3]
            turn = wanted[min(at // 2, len(wanted) - 1)]
            if self.program.has_generation_marks:
                if following and following[0][0] == gap:  # the next block goes on with the same turn
                    continue
                turn = layout.pieces[gap - 1].message if gap > first_gap else turn
            is_call = "tool_calls" in conversation.messages[turn]
            end, stop = turns.with_stop(
                layout.gaps[gap], start * (first_gap == gap), end, is_call=is_call, ends_text=gap == len(layout.pieces)
            )
            edges[at + 1] = min([(gap, end), *following])
        return edges, stop

    def _literals(self, parts: list[str], text: str, breaks: set[int]) -> list[int]:
        """Return where the special tokens start, in the rendered `text`, that came from the conversation."""
        starts = [0, *itertools.accumulate(map(len, parts))]
        literals = []
        for found in self._special.finditer(text):
            part = bisect.bisect_right(starts, found.start()) - 1
            if part % 2 or found.end() > starts[part + 1] or found.start() in breaks:
                literals.append(found.start())
        return literals

    def _breaks(self, conversation: Conversation, text: str) -> set[int]:
        """Return where a record's special tokens start, even in gaps, by rendering it with a break inside each.

        Where that changes the text, the template reads the token as markup, as many read an assistant's </think>.
        """
        seen: dict[tuple[str, str], None] = {}  # each token, with the role of whoever wrote it

        def attempt(spared: set[tuple[str, str]]) -> set[int] | None:
            def broken(value: Any, role: str) -> Any:
                def change(found: re.Match[str]) -> str:
                    seen[role, found[0]] = None
                    return found[0] if (role, found[0]) in spared else found[0][0] + _BREAK + found[0][1:]

                return _with_texts(value, lambda each: self._special.sub(change, each))

            messages = [broken(message, message["role"]) for message in conversation.messages]
            try:
                changed = Conversation(messages, broken(conversation.tools, ""), broken(conversation.variables, ""))
                parts = self.program.render(changed).split(_BREAK)
            except RefusedError:
                return None
            return {end - 1 for end in itertools.accumulate(map(len, parts[:-1]))} if "".join(parts) == text else None

        if (breaks := attempt(set())) is not None:
            return breaks
        everything = set(seen)
        return set().union(*(attempt(everything - {each}) or () for each in everything))


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _with_texts(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_texts(each, change) for each in value]
    return change(value) if isinstance(value, str) else value
