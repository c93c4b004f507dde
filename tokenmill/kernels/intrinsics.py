"""Machine operations that numba lacks, as portable LLVM IR. All of them honour NUMBA_BOUNDSCHECK."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8 = ir.IntType(8)
I32 = ir.IntType(32)
I64 = ir.IntType(64)


def address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, width: int) -> Any:
    """A pointer to `width` elements of a one-dimensional array, from `index` on."""
    view = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        for edge in (index, builder.add(index, I64(width - 1))):
            cgutils.do_boundscheck(context, builder, edge, view.nitems)
            with builder.if_then(builder.icmp_signed("<", edge, I64(0))):
                context.call_conv.return_user_exc(builder, IndexError, ("negative index",))
    return builder.gep(view.data, [index])


@intrinsic
def load64(typing: Any, array: Any, index: Any) -> Any:
    """The eight bytes from `array[index]` on, as one little-endian integer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = address(context, builder, array, args[0], args[1], 8)
        return builder.load(builder.bitcast(pointer, I64.as_pointer()), align=1)

    return types.uint64(array, types.int64), emit


@intrinsic
def store64(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """The reverse of `load64`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = address(context, builder, array, args[0], args[1], 8)
        builder.store(args[2], builder.bitcast(pointer, I64.as_pointer()), align=1)

    return types.void(array, types.int64, types.uint64), emit


@intrinsic
def copy(typing: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """`target[to : to + count] = source[start : start + count]` for count > 0; the two may overlap."""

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
    """`first if condition else second` for uint64, with no branch for the processor to guess wrongly."""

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
