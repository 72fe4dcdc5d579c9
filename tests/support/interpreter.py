"""Mends Triton's interpreter. A test file that runs kernels imports the fixture."""

import operator
import os
import warnings
from dataclasses import replace

import numpy as np
import pytest

interpreter = pytest.importorskip("triton.runtime.interpreter")
core = pytest.importorskip("triton.language.core")


def _as_float64(operand):
    if operand.dtype.scalar.is_bf16():  # kept as 16-bit integers, which it would multiply as such
        return (operand.data.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return operand.data.astype(np.float64)


def _remember_types(monkeypatch):
    """Over half of its time goes into working out the same few types, at every operation."""
    init_block, init_tensor = core.block_type.__init__, core.tensor.__init__
    find_numpy_type = interpreter._get_np_dtype
    blocks, tensors, numpy_types = {}, {}, {}

    def block(self, element_ty, shape):
        key = element_ty.name, *map(operator.index, shape)
        if key not in blocks:
            init_block(self, element_ty, shape)
            blocks[key] = vars(self)
        self.__dict__ = blocks[key]

    def tensor(self, handle, kind):
        if kind.name not in tensors:
            init_tensor(self, None, kind)
            tensors[kind.name] = vars(self)
        self.__dict__ = tensors[kind.name] | {"handle": handle}

    def numpy_type(kind):
        if kind.name not in numpy_types:
            numpy_types[kind.name] = find_numpy_type(kind)
        return numpy_types[kind.name]

    monkeypatch.setattr(core.block_type, "__init__", block)
    monkeypatch.setattr(core.tensor, "__init__", tensor)
    monkeypatch.setattr(interpreter, "_get_np_dtype", numpy_type)


@pytest.fixture(autouse=True)
def mended_interpreter(monkeypatch):
    if os.environ.get("TRITON_INTERPRET") == "1":  # a real compiler shares these types
        _remember_types(monkeypatch)
    patch_tensor = interpreter._patch_lang_tensor
    patch_and_call, patched_for = interpreter.InterpretedFunction.__call__, set()

    def patch_index_too(tensor, scope):
        """The interpreter calls int() on arrays of one element, which NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def dot(self, left, right, total, *precision):
        """As a card does: 16 inputs at a time, and alike in every place of a tile, unlike BLAS."""
        left, right, sums = _as_float64(left), _as_float64(right), total.data
        for first in range(0, len(right), 16):
            sums = (sums + left[:, first : first + 16] @ right[first : first + 16]).astype("f4")
        return interpreter.TensorHandle(sums, total.dtype.scalar)

    def call(self, *args, **options):
        """It patches the whole language again at each call within a kernel, which is slow."""
        if self.fn.__module__ in patched_for:
            return self.rewrite()(*args, **options)
        patched_for.add(self.fn.__module__)
        return patch_and_call(self, *args, **options)

    # Its checks for integer overflow are computed even though nothing reads them.
    options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index_too)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
    with (
        np.errstate(all="ignore"),
        warnings.catch_warnings(),
    ):  # lanes that are masked off hold anything
        warnings.filterwarnings("ignore", "All-NaN")
        yield
