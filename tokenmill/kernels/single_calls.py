"""Encode one str into a list, or decode one list into a str, in a single call of under a microsecond.

The work is that of the batch kernels. What is saved is the way in: their arrays are *pinned*, which hands over all of
them as one address, and Python's objects are read and made through CPython's stable ABI. These kernels hold the
GIL throughout, so threads can share one set of arrays. Each returns None for what it leaves to its caller.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .added import Trie, find_spans
from .automaton import CHECKPOINT_BITS, Automaton, find_matches, new_visited
from .bpe import Model
from .chars import char_classes, translate_rows
from .encode import OUT, ROW, SLACK, WORD, Cache, LongScratch, WordEncoder, encode_words, long_scratch
from .intrinsics import I64, WINDOW, copy, load64, store64
from .jit import inline, kernel
from .ragged import Array, Ragged, read_only
from .safe_cuts import find_cuts
from .split import O200K, Splitter, find_words

MAX_TEXT_BYTES = 1 << 16  # a longer text is worth releasing the GIL for
REWRITTEN = MAX_TEXT_BYTES  # where a span is written anew, behind the text
MAX_GROWTH = 7  # of a text whose bytes are replaced
DECODED_BYTES = 1 << 22
FULL = -1  # as `progress[WORD]`: the cache has no room
Cuts = Splitter | Automaton | tuple[Array, Array, bool]  # the last has the arguments of `cut_safely`
TextEncoder = tuple[Callable[[str, bool], Any], Callable[[], bool]]
OBJECT = types.Object(object)  # any Python object, as the pointer that it is

_str_length = types.ExternalFunction("PyUnicode_GetLength", types.intp(OBJECT))
_str_to_utf8 = types.ExternalFunction("PyUnicode_AsUTF8AndSize", types.intp(OBJECT, types.uintp))
_str_from_utf8 = types.ExternalFunction("PyUnicode_DecodeUTF8", types.intp(types.uintp, types.intp, types.uintp))
_copy_memory = types.ExternalFunction("memcpy", types.intp(types.uintp, types.intp, types.intp))
_new_list = types.ExternalFunction("PyList_New", types.intp(types.intp))
_list_size = types.ExternalFunction("PyList_Size", types.intp(OBJECT))
_get_item = types.ExternalFunction("PyList_GetItem", types.intp(OBJECT, types.intp))
_set_item = types.ExternalFunction("PyList_SetItem", types.intc(types.intp, types.intp, types.intp))
_new_int = types.ExternalFunction("PyLong_FromSsize_t", types.intp(types.intp))
_int_value = types.ExternalFunction("PyLong_AsSsize_t", types.intp(types.intp))
_add_reference = types.ExternalFunction("Py_IncRef", types.void(types.intp))
_pause_collector = types.ExternalFunction("PyGC_Disable", types.intc())
_resume_collector = types.ExternalFunction("PyGC_Enable", types.intc())


class Rewrite(NamedTuple):
    """This says how each span of text is changed before it is cut, as `Replace` and `Prepend` would change it."""

    table: Array  # as for `translate`
    prefix: int  # its bytes, the first lowest
    prefix_bytes: int
    unless_present: bool
    only_first: bool


class Encoding(NamedTuple):
    """This holds all that encoding one text reads and writes."""

    trie: Trie
    rewrite: Rewrite | None
    splitter: Splitter | None  # Words are cut by this,
    matching: tuple[Automaton, Array, Array, Array] | None  # or with the arguments of `find_matches`,
    safe_cuts: tuple[Array, Array, bool] | None  # or with those of `find_cuts`
    classes: Array
    model: Model
    cache: Cache
    scratch: LongScratch
    text: Array
    writable_text: Array  # the same memory
    spans: Array  # rows of starts, lengths and the ids that follow
    bounds: Array  # of the words
    pairs: Array  # rows for what a batch kernel takes as offsets, since each batch here is of one text
    progress: Array
    output: Array
    id_objects: Array  # the address of a Python int for each id, which is faster to share than to make


def text_encoder(encoder: WordEncoder, ints: list[int], trie: Trie, rewrite: Rewrite | None, cuts: Cuts) -> TextEncoder:
    """Return a function of (text, as_list) that gives a str's ids or their number, and one that tells when it is full.

    `ints` is `list(range(vocab_size))`.
    """
    room = MAX_TEXT_BYTES * (MAX_GROWTH if rewrite else 1) + 2 * WINDOW
    matching = None
    if isinstance(cuts, Automaton):
        matching = (cuts, np.ones((2, 2), np.bool_), new_visited(cuts, room), np.zeros(room, np.bool_))
    text = np.zeros(REWRITTEN + room, np.uint8)
    state = Encoding(
        trie=trie,
        rewrite=rewrite,
        splitter=cuts if isinstance(cuts, Splitter) else None,
        matching=matching,
        safe_cuts=cuts if type(cuts) is tuple else None,
        classes=char_classes(),
        model=encoder.model,
        cache=encoder.cache,
        scratch=long_scratch(room),
        text=read_only(text),
        writable_text=text,
        spans=np.empty((3, MAX_TEXT_BYTES + 1), np.int64),
        bounds=np.empty(room, np.int64),
        pairs=np.zeros((5, 2), np.int64),
        progress=np.zeros(3, np.int64),
        output=np.empty(4 * (room + MAX_GROWTH * MAX_TEXT_BYTES) + SLACK, np.uint8),
        id_objects=np.fromiter(map(id, ints), np.int64, len(ints)),
    )
    return _pinned(encode_text, state, ints, OBJECT, types.boolean), lambda: state.progress[WORD] == FULL


def list_decoder(tokens: list[bytes | None], errors: str, *, strips_space: bool) -> Callable[[list[int]], Any]:
    """Return a function that joins the `tokens` of a list of ids, and decodes them as `bytes.decode` does.

    A token is None for an id that has none. With `strips_space`, one space at the start is left out.
    """
    spellings = Ragged.from_bytes([*(token or b"" for token in tokens), bytes(SLACK)])
    ranges = spellings.offsets[:-2] << 32 | spellings.lengths[:-1]
    ranges[[token is None for token in tokens]] = DECODED_BYTES + 1  # which never fits
    handler = read_only(np.frombuffer(f"{errors}\0".encode(), np.uint8))
    state = (ranges, spellings.values, np.empty(DECODED_BYTES + SLACK, np.uint8), handler, strips_space)
    return _pinned(decode_list, state, None, OBJECT)


def _pinned(compiled: Any, state: tuple, keep_alive: object, *argument_types: Any) -> Callable[..., Any]:
    """Bind a kernel's first two arguments to `state`. Its entry point is called directly, with no dispatch on types."""
    entry = compiled.compile((types.int64, types.TypeRef(numba.typeof(state)), *argument_types))
    flat = np.array(list(_flatten(state)), np.uint64)
    return functools.partial(entry, flat.ctypes.data, (flat, state, keep_alive))  # a TypeRef's value is never read


def _flatten(value: Any) -> Iterator[int]:
    if isinstance(value, tuple):
        for each in value:
            yield from _flatten(each)
    elif isinstance(value, np.ndarray):
        yield from (value.ctypes.data, *value.shape)
    elif value is not None:
        yield int(value) % 2**64


@intrinsic
def _unpin(typing: Any, address: Any, state_type: Any) -> Any:
    """Rebuild a tuple of tuples, contiguous arrays, integers and None from what `_flatten` made of it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start = builder.inttoptr(args[0], I64.as_pointer())
        words = (builder.load(builder.gep(start, [I64(place)])) for place in range(1 << 16))

        def rebuild(kind: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, [rebuild(each) for each in kind])
            if kind == types.none:
                return context.get_dummy_value()
            if not isinstance(kind, types.Array):
                return context.cast(builder, next(words), types.int64, kind)
            slot = cgutils.alloca_once(builder, context.get_value_type(kind), zfill=True)
            array = context.make_array(kind)(context, builder, ref=slot)
            data = builder.inttoptr(next(words), array.data.type)
            shape = [next(words) for _ in range(kind.ndim)]
            size = I64(np.dtype(str(kind.dtype)).itemsize)
            strides = [*(builder.mul(length, size) for length in shape[1:]), size]
            context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
            return builder.load(slot)

        return rebuild(state_type.instance_type)

    return state_type.instance_type(address, state_type), emit


@intrinsic
def _as_object(typing: Any, address: Any) -> Any:
    """Return the object at an address, and pass on the reference to it. For 0, clear any error and return None."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        python = context.get_python_api(builder)
        result = cgutils.alloca_once_value(builder, builder.inttoptr(args[0], python.pyobj))
        with cgutils.if_unlikely(builder, builder.icmp_signed("==", args[0], I64(0))):
            python.err_clear()
            builder.store(python.make_none(), result)
        return builder.load(result)

    return OBJECT(types.int64), emit


@inline
def _rewrite(state: Encoding, rewrite: Rewrite | None, span: Array) -> None:
    """Write the span anew behind the text, and move the `span` offsets to there."""
    if rewrite is not None:
        moved = state.pairs[2]
        moved[0] = REWRITTEN + rewrite.prefix_bytes
        store64(state.writable_text, REWRITTEN, np.uint64(rewrite.prefix))
        translate_rows(state.text, span, rewrite.table, state.writable_text, moved)
        first_bytes = np.int64(load64(state.text, moved[0])) & (1 << 8 * rewrite.prefix_bytes) - 1
        is_present = moved[1] - moved[0] >= rewrite.prefix_bytes and first_bytes == rewrite.prefix
        goes_without = (rewrite.unless_present and is_present) or (rewrite.only_first and span[0] > 0)
        span[0] = moved[0] if goes_without else REWRITTEN
        span[1] = moved[1]


@inline
def _find_words(state: Encoding, splitter: Any, matching: Any, safe_cuts: Any, text: Array, span: Array) -> None:
    """Cut the start of `text`, up to `span[1]`. Of the three ways, numba compiles only the one that is not None."""
    firsts = state.pairs[3]
    if splitter is not None:
        last_window = len(text) - WINDOW if splitter.family <= O200K else -1
        find_words(text, span, splitter, state.classes, last_window, state.bounds, firsts)
    if matching is not None:
        automaton, cuts, visited, is_gap = matching
        for checkpoint in range((span[1] >> CHECKPOINT_BITS) + 1):
            visited[checkpoint].fill(0)
        may_run = automaton.can_start[ord("e")]
        find_matches(text[: span[1]], span, automaton, cuts, may_run, visited, state.bounds, firsts, is_gap)
    if safe_cuts is not None:
        find_cuts(text, span, safe_cuts[0], safe_cuts[1], safe_cuts[2], state.bounds, firsts)


@inline
def _list_of_ids(state: Encoding, count: int) -> int:
    was_collecting = _pause_collector()  # a collection could run Python code, and so let in another thread
    ids = _new_list(count)
    if was_collecting:
        _resume_collector()
    width = state.cache.id_bytes
    for place in range(count if ids else 0):
        token = state.id_objects[load64(state.output, place * width) & np.uint64((1 << 8 * width) - 1)]
        _add_reference(token)
        _set_item(ids, place, token)
    return ids


@functools.partial(kernel, holds_gil=True)
def encode_text(address: int, state_type: Any, given: Any, as_list: bool) -> Any:
    state = _unpin(address, state_type)
    span = state.pairs[0]
    utf8 = _str_to_utf8(given, span[1:].ctypes.data) if 0 <= _str_length(given) <= MAX_TEXT_BYTES else 0
    if not utf8 or span[1] > MAX_TEXT_BYTES:
        return _as_object(0)
    span[0] = state.progress[OUT] = 0
    _copy_memory(state.text.ctypes.data, utf8, span[1])
    starts, lengths, ids_after = state.spans[0], state.spans[1], state.spans[2]
    find_spans(state.text, span, state.trie, state.classes, starts, lengths, ids_after, state.pairs[1])
    for number in range(state.pairs[1, 1]):
        if lengths[number]:
            span[0] = starts[number]
            span[1] = starts[number] + lengths[number]
            _rewrite(state, state.rewrite, span)
            text = state.text[span[0] :]
            span[0], span[1] = 0, span[1] - span[0]
            _find_words(state, state.splitter, state.matching, state.safe_cuts, text, span)
            firsts = state.pairs[3]
            bounds = state.bounds[: firsts[1] + 1]
            state.progress[WORD] = state.progress[ROW] = 0
            encode_words(
                state.model,
                state.cache,
                state.scratch,
                text,
                bounds,
                firsts,
                state.output,
                state.pairs[4],
                state.progress,
            )
            if state.progress[WORD] < firsts[1]:
                state.progress[WORD] = FULL
                return _as_object(0)
        if number + 1 < state.pairs[1, 1]:
            store64(state.output, state.progress[OUT], np.uint64(ids_after[number]))
            state.progress[OUT] += state.cache.id_bytes
    count = state.progress[OUT] // state.cache.id_bytes
    return _as_object(_list_of_ids(state, count) if as_list else _new_int(count))


@functools.partial(kernel, holds_gil=True)
def decode_list(address: int, state_type: Any, ids: Any) -> Any:
    ranges, spellings, text, errors, strips_space = _unpin(address, state_type)
    count = _list_size(ids)
    size = 0
    for place in range(count):
        token = np.uint64(_int_value(_get_item(ids, place)))
        if token >= np.uint64(len(ranges)):
            return _as_object(0)
        start = ranges[token] >> 32
        length = ranges[token] & 0xFFFFFFFF
        if size + length > DECODED_BYTES:
            return _as_object(0)
        copy(text, size, spellings, start, SLACK)  # the next token overwrites what was too much
        if length > SLACK:
            copy(text, size, spellings, start, length)
        size += length
    first = np.int64(strips_space and size > 0 and text[0] == ord(" "))
    return _as_object(_str_from_utf8(text[first:].ctypes.data, size - first, errors.ctypes.data) if count >= 0 else 0)
