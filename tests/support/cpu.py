"""The `cpu` back end in every form: those that this processor runs, and stand-ins for the rest.

A stand-in has the real form's geometry, packing and byte arithmetic. Only the dot and lookup
instructions are replaced, by functions written from their definitions in the manuals.
"""

import functools
import re
import zlib
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from llvmlite import ir

from paceline.backends.cpu import compiler, isa
from paceline.backends.cpu.backend import CpuBackend
from paceline.backends.cpu.kernels.emitter import I32, Emitter
from paceline.backends.reference import ReferenceBackend

REFERENCE = ReferenceBackend(torch.device("cpu"))

# The checkpoint's type and the quantization, by the name of the weight format.
FORMATS = {
    "f32": (torch.float32, None),
    "bf16": (torch.bfloat16, None),
    "f16": (torch.float16, None),
    "q8_0": (torch.bfloat16, "q8_0"),
    "q4_0": (torch.bfloat16, "q4_0"),
}

# How each instruction widens its first factor. The second is always signed.
_WIDENING = {"vpdpbusd": "zext", "vpdpwssd": "sext", "sdot": "sext"}
# The disk cache goes by a form's name, so a stand-in's differs, and changes with this file.
_MARK = f"-emulated-{zlib.crc32(Path(__file__).read_bytes()):x}"

_NATIVE = isa.host_isas()
FORMS = [pytest.param(form, id=form.name) for form in _NATIVE] + [
    pytest.param(replace(form, name=form.name + _MARK, features=()), id=f"{form.name}-emulated")
    for form in (isa.AVX512, isa.NEON)
    if form not in _NATIVE
]


@functools.cache
def cpu_backend(form=None, threads=2):
    """Shared, since compiling kernels is most of what these tests cost."""
    backend = CpuBackend(threads, form)
    if backend.isa.name.endswith(_MARK):
        emulating = mock.patch.object(compiler, "Emitter", _EmulatingEmitter)
        backend.compiler.address = emulating(backend.compiler.address)
    return backend


class _EmulatingEmitter(Emitter):
    def finish(self):
        """Unoptimized, which compiles several times as fast and computes the same."""
        for attribute in ("noinline", "optnone"):
            self.builder.function.attributes.add(attribute)
        return super().finish()

    def assembly(self, text, constraints, *operands):
        if not text:
            return operands[0]
        # In AT&T's order the destination comes last. $0 is the result, which $1 is tied to.
        mnemonic, second, first = re.fullmatch(r"(\w+) \$(\d), \$(\d), \$0", text).groups()
        assert constraints.startswith("=v,0,")
        return self._dot(mnemonic, operands[0], operands[int(first) - 1], operands[int(second) - 1])

    def call(self, intrinsic, result, *arguments):
        if ".sdot." in intrinsic:
            return self._dot("sdot", *arguments)
        if ".pshuf.b" in intrinsic or ".tbl1." in intrinsic:
            return self._instruction("lookup", _define_lookup, *arguments)
        return super().call(intrinsic, result, *arguments)

    def _dot(self, mnemonic, *operands):
        define = functools.partial(_define_dot, widening=_WIDENING[mnemonic])
        return self._instruction(mnemonic, define, *operands)

    def _instruction(self, mnemonic, define, *operands):
        kind = operands[0].type
        if mnemonic not in self.module.globals:
            signature = ir.FunctionType(kind, [operand.type for operand in operands])
            function = ir.Function(self.module, signature, mnemonic)
            function.linkage = "internal"
            function.attributes.add("noinline")  # hundreds of copies would be slow to compile
            function.attributes.add("nounwind")
            define(ir.IRBuilder(function.append_basic_block()), *function.args)
        return super().call(mnemonic, kind, *operands)


def _define_lookup(builder, table, indices):
    """Each byte picks from its own 16 of the table. x86 and Arm agree for indices of 0 to 15."""
    result = indices
    for lane in range(table.type.count):
        index = builder.zext(builder.extract_element(indices, I32(lane)), I32)
        picked = builder.extract_element(table, builder.add(index, I32(lane - lane % 16)))
        result = builder.insert_element(result, picked, I32(lane))
    builder.ret(result)


def _define_dot(builder, total, first, second, widening):
    """Each 32-bit lane gains the products of its parts, and wraps around."""
    wide, lanes = ir.VectorType(I32, first.type.count), total.type.count
    products = builder.mul(getattr(builder, widening)(first, wide), builder.sext(second, wide))
    parts = wide.count // lanes
    for part in range(parts):
        order = ir.Constant(total.type, list(range(part, wide.count, parts)))
        total = builder.add(total, builder.shuffle_vector(products, products, order))
    builder.ret(total)
