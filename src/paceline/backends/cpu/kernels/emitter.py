"""A small vector language over llvmlite: values with operators, memory, loops.

Addresses are 64-bit integers, and every argument of a kernel is one such integer. No instruction
carries a fast-math flag, so the order of operations written here is the order that runs.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

from llvmlite import ir

from paceline.backends.cpu.isa import Isa

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
Type: TypeAlias = Any
Operand: TypeAlias = "Value | int | float"
Use: TypeAlias = Literal["read", "write"]
vector = ir.VectorType


def _element(kind: Type) -> Type:
    return getattr(kind, "element", kind)


class Value:
    """A scalar or a vector. Numbers and scalars on an operator's right go to every lane."""

    def __init__(self, emitter: "Emitter", raw: Any) -> None:
        self.emitter, self.raw, self.type = emitter, raw, raw.type
        self.lanes: int = getattr(raw.type, "count", 1)

    def like(self, other: Operand) -> "Value":
        if not isinstance(other, Value):
            return self.emitter.constant(self.type, other)
        return other if other.type == self.type else other.splat(self.lanes)

    def of(self, element: Type) -> Type:
        """This value's shape with another element type."""
        return vector(element, self.lanes) if hasattr(self.type, "count") else element

    def _binary(self, for_integers: str, for_floats: str, other: Operand) -> "Value":
        name = for_floats if _element(self.type) == F32 else for_integers
        return self.emitter.instruction(name, self, self.like(other))

    def _compare(self, relation: str, other: Operand) -> "Value":
        name = "fcmp_ordered" if _element(self.type) == F32 else "icmp_signed"
        return self.emitter.instruction(name, relation, self, self.like(other))

    def __add__(self, other: Operand) -> "Value":
        return self._binary("add", "fadd", other)

    def __sub__(self, other: Operand) -> "Value":
        return self._binary("sub", "fsub", other)

    def __mul__(self, other: Operand) -> "Value":
        return self._binary("mul", "fmul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self._binary("sdiv", "fdiv", other)

    def __and__(self, other: Operand) -> "Value":
        return self.emitter.instruction("and_", self, self.like(other))

    def __or__(self, other: Operand) -> "Value":
        return self.emitter.instruction("or_", self, self.like(other))

    def __xor__(self, other: Operand) -> "Value":
        return self.emitter.instruction("xor", self, self.like(other))

    def __lshift__(self, other: Operand) -> "Value":
        return self.emitter.instruction("shl", self, self.like(other))

    def __rshift__(self, other: Operand) -> "Value":
        return self.emitter.instruction("lshr", self, self.like(other))

    def __lt__(self, other: Operand) -> "Value":
        return self._compare("<", other)

    def __gt__(self, other: Operand) -> "Value":
        return self._compare(">", other)

    def select(self, if_true: "Value", if_false: Operand) -> "Value":
        return self.emitter.instruction("select", self, if_true, if_true.like(if_false))

    def at_least(self, floor: Operand) -> "Value":
        """Keeps a NaN, as does `at_most`."""
        return (self < floor).select(self.like(floor), self)

    def at_most(self, ceiling: Operand) -> "Value":
        return (self > ceiling).select(self.like(ceiling), self)

    def convert(self, instruction: str, element: Type) -> "Value":
        return self.emitter.instruction(instruction, self, self.of(element))

    def view(self, kind: Type) -> "Value":
        """The same bits as another type."""
        return self.emitter.instruction("bitcast", self, kind)

    def as_float(self) -> "Value":
        """The float32 whose bits an argument carries."""
        return self.convert("trunc", I32).view(F32)

    def unary(self, intrinsic: str) -> "Value":
        return self.emitter.call(f"llvm.{intrinsic}.{self.suffix}", self.type, self)

    @property
    def suffix(self) -> str:
        return f"v{self.lanes}f32" if hasattr(self.type, "count") else "f32"

    def lane(self, index: int) -> "Value":
        return self.emitter.instruction("extract_element", self, self.emitter.constant(I32, index))

    def pick(self, lanes: Sequence[int], second: "Value | None" = None) -> "Value":
        """A vector of the given lanes; those of `second` are numbered after this value's."""
        order = ir.Constant(vector(I32, len(lanes)), list(lanes))
        return self.emitter.instruction("shuffle_vector", self, second or self, order)

    def splat(self, lanes: int) -> "Value":
        return self.view(vector(self.type, 1)).pick([0] * lanes)

    def fold(self, combine: Any) -> "Value":
        """Combines the lanes into a scalar, half with half."""
        if self.lanes == 1:
            return self.lane(0)
        half = self.lanes // 2
        folded: Value = combine(self.pick(range(half)), self.pick(range(half, 2 * half)))
        result = folded.fold(combine)
        return combine(result, self.lane(2 * half)) if self.lanes % 2 else result

    def halve_to(self, lanes: int, combine: Any) -> "Value":
        """Combines every lane with those a multiple of `lanes` away. Both are powers of 2."""
        value = self
        while value.lanes > lanes:
            half = value.lanes // 2
            value = combine(value.pick(range(half)), value.pick(range(half, 2 * half)))
        return value

    def total(self) -> "Value":
        return self.fold(Value.__add__)

    def largest(self) -> "Value":
        return self.fold(Value.at_least)


class Variable:
    """A value that a loop updates."""

    def __init__(self, first: Value) -> None:
        self.emitter = first.emitter
        with self.emitter.builder.goto_entry_block():
            self.slot = self.emitter.builder.alloca(first.type)
        self.value = first

    @property
    def value(self) -> Value:
        return self.emitter.instruction("load", self.slot)

    @value.setter
    def value(self, new: Value) -> None:
        self.emitter.builder.store(new.raw, self.slot)


class Stored(Variable):
    """A variable that stays in memory, and so leaves the registers to others."""

    def __init__(self, first: Value, address: Value) -> None:
        self.emitter = first.emitter
        self.slot = self.emitter.builder.inttoptr(address.raw, first.type.as_pointer())
        self.value = first


class Emitter:
    """Writes one function, `void name(int64, ...)`, in a module of its own."""

    def __init__(self, name: str, isa: Isa, arity: int) -> None:
        self.isa = isa
        self.module = ir.Module(name)
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [I64] * arity), name)
        function.attributes.add("nounwind")
        # Else spilled vectors may straddle cache lines, which costs a tile a fifth of its speed.
        function.attributes.alignstack = 4 * isa.lanes
        entry, body = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(body)
        self.builder = ir.IRBuilder(body)
        self.arguments = [Value(self, argument) for argument in function.args]

    def finish(self) -> str:
        self.builder.ret_void()
        return str(self.module)

    def instruction(self, name: str, *operands: Any) -> Value:
        raw = [operand.raw if isinstance(operand, Value) else operand for operand in operands]
        return Value(self, getattr(self.builder, name)(*raw))

    def constant(self, kind: Type, number: float | Sequence[float]) -> Value:
        if hasattr(kind, "count") and not isinstance(number, Sequence):
            number = [number] * kind.count
        return Value(self, ir.Constant(kind, number))

    def call(self, intrinsic: str, result: Type, *arguments: Value) -> Value:
        function = self.module.globals.get(intrinsic)
        if function is None:
            signature = ir.FunctionType(result, [argument.type for argument in arguments])
            function = ir.Function(self.module, signature, intrinsic)
        return self.instruction("call", function, [argument.raw for argument in arguments])

    def assembly(self, text: str, constraints: str, *operands: Value) -> Value:
        """An instruction that updates its first operand. LLVM keeps these in order."""
        signature = ir.FunctionType(operands[0].type, [operand.type for operand in operands])
        raw = [operand.raw for operand in operands]
        return self.instruction("asm", signature, text, constraints, raw, True)

    def _pointer(self, address: Value, kind: Type) -> Any:
        return self.builder.inttoptr(address.raw, kind.as_pointer())

    def load(self, address: Value, element: Type, lanes: int | None = None) -> Value:
        kind = element if lanes is None else vector(element, lanes)
        return Value(self, self.builder.load(self._pointer(address, kind), align=1))

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.raw, self._pointer(address, value.type), align=1)

    def stack(self, size: int) -> Value:
        """The address of scratch bytes. LLVM cannot see through it, so stores there stay stores."""
        with self.builder.goto_entry_block():
            slot = self.builder.alloca(I8, size)
            slot.align = 64
            return self.assembly("", "=r,0", Value(self, self.builder.ptrtoint(slot, I64)))

    def prefetch(self, address: Value, size: int, use: Use = "read") -> None:
        flags = [self.constant(I32, flag) for flag in (int(use == "write"), 3, 1)]
        for line in range(0, size, 64):
            pointer = Value(self, self._pointer(address + line, I8))
            self.call("llvm.prefetch.p0", ir.VoidType(), pointer, *flags)

    def prefetch_row(self, address: Value, size: int, use: Use = "read") -> None:
        """Asks for all of it at once, since another core may hold it, a long wait away."""
        with self.loop(0, size, 64) as line:
            self.prefetch(address + line, 64, use)

    @contextmanager
    def loop(self, start: "Value | int", stop: "Value | int", step: int = 1) -> Iterator[Value]:
        index = Variable(start if isinstance(start, Value) else self.constant(I64, start))
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        current = index.value
        self.builder.cbranch((current < stop).raw, body, after)
        self.builder.position_at_end(body)
        yield current
        index.value = current + step
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    def chunks(self, width: int, lanes: int | None = None) -> Iterator[tuple[Value, int]]:
        """Covers `width` values: (index, lanes) for a loop over whole vectors, then the rest."""
        lanes = lanes or 2 * self.isa.lanes
        rest = width % lanes
        if width >= lanes:
            with self.loop(0, width - rest, lanes) as index:
                yield index, lanes
        if rest:
            yield self.constant(I64, width - rest), rest
