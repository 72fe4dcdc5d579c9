"""What the compiled control code needs that Numba lacks: raw addresses, calls and atomics."""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_I64 = ir.IntType(64)
_ON_X86 = binding.get_process_triple().startswith("x86")


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _I64.as_pointer())


@intrinsic
def pointer(_typing: Any, address: Any, element: Any) -> Any:
    """An address as a pointer to `element`, a NumPy scalar type."""
    result = types.CPointer(element.dtype)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, element), generate


@intrinsic
def call(_typing: Any, address: Any, arguments: Any) -> Any:
    """Calls a kernel with a tuple of int64. By the C conventions it may ignore the last ones."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        words = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(ir.VoidType(), [_I64] * len(words))
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), words)
        return context.get_dummy_value()

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), generate


@intrinsic
def atomic_load(_typing: Any, address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.load_atomic(_word(builder, values[0]), "seq_cst", 8)

    return types.int64(types.int64), generate


@intrinsic
def atomic_add(_typing: Any, address: Any, amount: Any) -> Any:
    """Returns the value before."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", _word(builder, values[0]), values[1], "seq_cst")

    return types.int64(types.int64, types.int64), generate


@intrinsic(prefer_literal=True)
def prefetch(_typing: Any, address: Any, to_write: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        flags = (to_write.literal_value, 3, 1)  # and keep it; it is data
        arguments = [_word(builder, values[0]), *(ir.IntType(32)(int(flag)) for flag in flags)]
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, arguments)
        return context.get_dummy_value()

    return types.void(types.int64, to_write), generate


@intrinsic
def pause(_typing: Any) -> Any:
    """Tells the processor that this thread is waiting."""

    def generate(context: Any, builder: Any, _signature: Any, _values: Any) -> Any:
        if _ON_X86:
            kind = ir.FunctionType(ir.VoidType(), [])
            hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause")
            builder.call(hint, [])
        return context.get_dummy_value()

    return types.void(), generate
