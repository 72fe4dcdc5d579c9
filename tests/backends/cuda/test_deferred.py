import weakref
from functools import partial

import torch

from paceline.backends.cuda.deferred import Deferred
from paceline.backends.cuda.matrices import pack
from support.cuda import DEVICE, NATIVE, random, rows_of, run


def test_a_computed_result_lets_go_of_its_inputs():
    """A draft's taps last for the whole pass, and would each keep an MLP's activations."""
    deferred, source = Deferred(DEVICE), random(2, 3)
    result = deferred.promise(2, 3, partial(lambda source, out: out.copy_(source), source))
    expected, source = source.clone(), weakref.ref(source)
    assert deferred.compute(result, torch.float16).equal(expected.half())
    assert source() is not None
    assert deferred.compute(result).equal(expected)
    assert source() is None


def test_an_operand_is_the_same_whether_or_not_it_was_computed_before():
    table, weight = random(2, 32), pack(random(8, 32, seed=1).bfloat16(), None, NATIVE)

    def graph(ops):
        fresh, known = ops.embed(table, 0.3), ops.embed(table, 0.3)
        ops.real(known)
        return ops.linear(fresh, weight), ops.linear(known, weight)

    first, second = run(graph, rows_of([1, 0]))
    assert first.equal(second)
