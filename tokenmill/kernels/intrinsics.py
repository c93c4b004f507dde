"""This module has machine operations that numba lacks, as portable LLVM IR that honours NUMBA_BOUNDSCHECK."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from .jit import inline

I8 = ir.IntType(8)
I32 = ir.IntType(32)
I64 = ir.IntType(64)


def address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, width: int) -> Any:
    """Return a pointer to `width` elements of a one-dimensional array, from `index` on."""
    view = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        for edge in (index, builder.add(index, I64(width - 1))):
            cgutils.do_boundscheck(context, builder, edge, view.nitems)
            with builder.if_then(builder.icmp_signed("<", edge, I64(0))):
                context.call_conv.return_user_exc(builder, IndexError, ("negative index",))
    return builder.gep(view.data, [index])


@intrinsic
def load64(typing: Any, array: Any, index: Any) -> Any:
    """Return the eight bytes from `array[index]` on, as one little-endian integer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = address(context, builder, array, args[0], args[1], 8)
        return builder.load(builder.bitcast(pointer, I64.as_pointer()), align=1)

    return types.uint64(array, types.int64), emit


@intrinsic
def store64(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Store an integer in the eight bytes from `array[index]` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = address(context, builder, array, args[0], args[1], 8)
        builder.store(args[2], builder.bitcast(pointer, I64.as_pointer()), align=1)

    return types.void(array, types.int64, types.uint64), emit


@intrinsic
def copy(typing: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """Do `target[to : to + count] = source[start : start + count]` for count > 0. The two may overlap."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = []
        for array_type, array, index in ((target, *args[:2]), (source, *args[2:4])):
            address(context, builder, array_type, array, builder.sub(builder.add(index, args[4]), I64(1)), 1)
            pointers.append(address(context, builder, array_type, array, index, 1))
        cgutils.raw_memmove(builder, *pointers, args[4], target.dtype.bitwidth // 8)

    if target.dtype != source.dtype:
        return None
    return types.void(target, types.int64, source, types.int64, types.int64), emit


@intrinsic
def choose(typing: Any, condition: Any, first: Any, second: Any) -> Any:
    """Return `first if condition else second` for uint64, with no branch for the processor to mispredict."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chosen = builder.select(*args)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return types.uint64(types.boolean, types.uint64, types.uint64), emit


@intrinsic
def prefetch(typing: Any, array: Any, row: Any) -> Any:
    """Start fetching `array[row]` into the cache. This reads nothing, so any row is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        view = context.make_array(array)(context, builder, args[0])
        stride = I64(array.dtype.bitwidth // 8) if array.ndim == 1 else builder.extract_value(view.strides, 0)
        offset = builder.mul(args[1], stride)
        pointer = builder.gep(builder.bitcast(view.data, I8.as_pointer()), [offset])
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for_reading = I32(0)
        keep_close = I32(3)
        data_cache = I32(1)
        builder.call(function, [pointer, for_reading, keep_close, data_cache])

    return types.void(array, types.int64), emit


# Vector and bit operations as portable LLVM IR, which LLVM lowers to AVX-512, AVX2, SSE or NEON.
#
# A mask is a uint64 with one bit for each byte of a 64-byte window, the first byte in the lowest bit.


WINDOW = 64
LANES = 32  # of `lowest`
ZERO = np.uint64(0)
ONE = np.uint64(1)
_BYTES = ir.VectorType(I8, WINDOW)
_DEFINED_FOR_ZERO = ir.IntType(1)(0)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    function_type = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def _load(context: Any, builder: Any, array_type: Any, array: Any, index: Any, vector: Any) -> Any:
    pointer = address(context, builder, array_type, array, index, vector.count)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


def _in_every_lane(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_BYTES(None), builder.trunc(value, I8), I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, WINDOW)(None))


@intrinsic
def between(typing: Any, text: Any, at: Any, low: Any, high: Any) -> Any:
    """Return the mask of the bytes from `text[at]` on with `low <= byte <= high`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lowest, highest = (_in_every_lane(builder, value) for value in args[2:])
        above = builder.sub(_load(context, builder, text, args[0], args[1], _BYTES), lowest)
        return builder.bitcast(builder.icmp_unsigned("<=", above, builder.sub(highest, lowest)), I64)

    return types.uint64(text, types.int64, types.int64, types.int64), emit


@intrinsic
def lowest(typing: Any, keys: Any, start: Any, count: Any) -> Any:
    """Return `min(keys[start : start + count])`, for unsigned keys and a positive multiple of LANES."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        key = ir.IntType(keys.dtype.bitwidth)
        vector = ir.VectorType(key, LANES)
        suffix = f"umin.v{LANES}i{key.width}"
        so_far = cgutils.alloca_once_value(builder, _load(context, builder, keys, args[0], args[1], vector))
        with cgutils.for_range_slice(builder, I64(LANES), args[2], I64(LANES)) as (offset, _):
            more = _load(context, builder, keys, args[0], builder.add(args[1], offset), vector)
            builder.store(_call(builder, f"llvm.{suffix}", vector, builder.load(so_far), more), so_far)
        least = _call(builder, f"llvm.vector.reduce.{suffix}", key, builder.load(so_far))
        return least if key == I64 else builder.zext(least, I64)

    return types.uint64(keys, types.uint64, types.uint64), emit


@intrinsic
def first_bit(typing: Any, mask: Any) -> Any:
    """Return the place of the lowest set bit, or 64 if there is none."""
    return types.int64(types.uint64), lambda _, builder, __, args: builder.cttz(args[0], _DEFINED_FOR_ZERO)


@intrinsic
def bit_length(typing: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sub(I64(64), builder.ctlz(args[0], _DEFINED_FOR_ZERO))

    return types.int64(types.uint64), emit


@intrinsic
def bit_count(typing: Any, mask: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def mirror(typing: Any, mask: Any) -> Any:
    return types.uint64(types.uint64), lambda _, builder, __, args: builder.bitreverse(args[0])


@intrinsic
def equal(typing: Any, text: Any, at: Any, byte: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        window = _load(context, builder, text, args[0], args[1], _BYTES)
        return builder.bitcast(builder.icmp_unsigned("==", window, _in_every_lane(builder, args[2])), I64)

    return types.uint64(text, types.int64, types.int64), emit


@intrinsic
def store_sums(typing: Any, target: Any, at: Any, base: Any, packed: Any) -> Any:
    """Set `target[at + i] = base + byte i of packed`, for all eight bytes. `target` is int64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        wide = ir.VectorType(I64, 8)
        first = builder.insert_element(wide(None), args[2], I32(0))
        bases = builder.shuffle_vector(first, first, ir.VectorType(I32, 8)(None))
        sums = builder.add(bases, builder.zext(builder.bitcast(args[3], ir.VectorType(I8, 8)), wide))
        pointer = address(context, builder, target, args[0], args[1], 8)
        builder.store(sums, builder.bitcast(pointer, wide.as_pointer()), align=8)

    return types.void(target, types.int64, types.int64, types.uint64), emit


@inline
def in_ranges(text: NDArray[Any], at: int, ranges: NDArray[Any]) -> np.uint64:
    """Return the mask of the bytes from `text[at]` on that lie in one of the rows of (lowest, highest)."""
    mask = ZERO
    for row in range(len(ranges)):
        mask |= between(text, at, ranges[row, 0], ranges[row, 1])
    return mask


@inline
def below(place: int) -> np.uint64:
    """Return the bits under `place`: 3 -> 0b111."""
    return (ONE << place) - ONE if place < WINDOW else ~ZERO


@inline
def spread(seeds: np.uint64, runs: np.uint64) -> np.uint64:
    """Return the bits of `runs` from each seed in it up to the end of its run, as a carry travels."""
    seeds &= runs
    return runs & ~(runs + seeds) | seeds
