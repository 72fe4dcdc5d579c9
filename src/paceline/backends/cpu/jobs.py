"""Records the operations that threads share out by panels, heads or states, instead of by rows.

Each fills in one of `records`.
"""

import math

import torch
from torch import Tensor

from paceline.backends.base import Norm
from paceline.backends.batch import MAX_TREE_NODES, PAGE_SIZE, Batch
from paceline.backends.cpu import records
from paceline.backends.cpu.kernels import attention, inputs, matmul
from paceline.backends.cpu.packing import PackedMatrix
from paceline.backends.cpu.script import ITEM, Given, Script, argument, stride
from paceline.backends.cpu.team import Argument


def linear(
    script: Script, x: Tensor, weight: PackedMatrix, bias: Tensor | None, residual: Tensor | None
) -> Tensor:
    layout, (stripes, panels, blocks, block_bytes) = weight.layout, weight.data.shape
    count = script.activations.count_of(x)
    row_bytes = (1 + stripes * blocks) * layout.record_bytes
    encoded = script.activations.scratch(row_bytes)
    encode = script.compiler.address(inputs.encode, layout=layout, width=x.shape[1])
    script.each_row(x, encode, x, ITEM, count, encoded)
    out = script.like(x, weight.outputs)
    job = script.job(
        records.MATMUL,
        rows=count,
        tiles=script.tiles(matmul.tile, layout.most_rows, layout=layout),
        tile_rows=layout.isa.tile_rows,
        most_rows=layout.most_rows,
        stripes=stripes,
        stripe_bytes=weight.data.strides[0],
        blocks=blocks,
        block_bytes=block_bytes,
        x=encoded,
        row_bytes=row_bytes,
        out_stride=stride(out),
        residual_stride=0 if residual is None else stride(residual),
    )
    step, zeros = 4 * layout.isa.panel, script.table([0] * layout.isa.panel)
    if bias is not None:
        bias = torch.nn.functional.pad(bias, (0, layout.isa.panel))
    script.stage(
        script.table([1]),
        panels,
        script.compiler.driver("matmul_panel"),
        job,
        script.scratch(64),
        Argument(script.address(weight.data), blocks * block_bytes),
        Argument(out.data_ptr(), step),
        zeros if bias is None else Argument(script.address(bias), step),
        zeros if residual is None else Argument(residual.data_ptr(), step),
        Argument(script.address(weight.factors), weight.factors.strides[0]),
    )
    return out


def write_cache(
    script: Script,
    keys: Tensor,
    values: Tensor,
    norm: Norm | None,
    rotary: Tensor,
    cache: Tensor,
    sliding: bool,
) -> None:
    parts = min(script.threads, cache.shape[1])
    job = script.job(
        records.CACHE_WRITE,
        **_head_fields(script, norm, rotary, cache),
        parts=parts,
        slots=script.batch.field(Batch.WINDOW_SLOT if sliding else Batch.SLOT),
        keys=keys,
        key_stride=stride(keys),
        values=values,
        value_stride=stride(values),
    )
    kernel = script.compiler.address(
        attention.write_cache, head_dim=cache.shape[-1], half=rotary.shape[1] // 2
    )
    script.stage(script.batch.run_count, parts, kernel, job, ITEM, script.address(cache))


def attend(
    script: Script,
    queries: Tensor,
    norm: Norm | None,
    rotary: Tensor,
    cache: Tensor,
    window: int | None,
    causal: bool,
) -> Tensor:
    batch, compiler, tokens = script.batch, script.compiler, script.limits.tokens
    heads, head_dim, tile_rows = cache.shape[1], cache.shape[-1], compiler.isa.query_rows
    parts = script.threads * max(1, heads // script.threads)
    # An odd number of cache lines, so that the rows of scores do not compete for the same sets.
    score_stride = 4 * (tokens + -tokens % (2 * PAGE_SIZE) + PAGE_SIZE)
    out = script.like(queries)
    job = script.job(
        records.ATTENTION,
        **_head_fields(script, norm, rotary, cache),
        parts=parts,
        group=queries.shape[1] // (heads * head_dim),
        head_dim=head_dim,
        window=window,
        causal=causal,
        tile_rows=tile_rows,
        positions=batch.field(Batch.POSITION),
        visible=batch.field(Batch.VISIBLE),
        masks=batch.field(Batch.MASK),
        table_starts=batch.field(Batch.WINDOW_TABLE if window else Batch.TABLE),
        tables=batch.tables.ctypes.data,
        queries=queries,
        query_stride=stride(queries),
        out=out,
        out_stride=stride(out),
        score_stride=score_stride,
        prepare_query=compiler.address(
            attention.prepare_query, head_dim=head_dim, half=rotary.shape[1] // 2
        ),
        softmax=compiler.address(attention.softmax),
        score_tiles=script.tiles(attention.score_tile, tile_rows, head_dim=head_dim),
        mix_tiles=script.tiles(attention.mix_tile, tile_rows, head_dim=head_dim),
    )
    scratch = script.scratch(tile_rows * (4 * head_dim + score_stride) + 64)  # see `_attend_tile`
    arguments = job, ITEM, script.address(cache), scratch
    script.stage(batch.run_count, parts, compiler.driver("attend"), *arguments)
    return out


def _head_fields(
    script: Script, norm: Norm | None, rotary: Tensor, cache: Tensor
) -> dict[str, Given]:
    weight, eps = script.norm(norm)
    return {
        "runs": script.batch.runs.ctypes.data,
        "run_count": script.batch.run_count,
        "heads": cache.shape[1],
        "page_stride": stride(cache),
        "norm": weight,
        "eps": eps,
        "rotary": rotary,
        "rotary_stride": stride(rotary),
    }


def recur(script: Script, step: int, states: Tensor, parts: int, *operands: Given) -> None:
    """`step` is the kernel that takes one part of a state through one token."""
    batch, part_bytes = script.batch, math.prod(states.shape[1:]) * states.itemsize // parts
    job = script.job(
        records.RECURRENCE,
        starts=batch.starts.ctypes.data,
        masks=batch.field(Batch.MASK),
        slots=batch.field(Batch.STATE),
        states=script.address(states),
        slot_stride=stride(states),
        parts=parts,
        part_bytes=part_bytes,
        step=step,
        operands=script.table(word for each in operands for word in argument(each)[:2]),
    )
    scratch = script.scratch(MAX_TREE_NODES * part_bytes)
    script.stage(batch.span_count, parts, script.compiler.driver("recur"), job, ITEM, scratch)
