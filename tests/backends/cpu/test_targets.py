"""The kernels compile for processors other than this one, to the instructions intended."""

import re
from typing import get_args

import pytest
from llvmlite import binding

from paceline.backends.cpu import compiler
from paceline.backends.cpu.isa import AVX2, AVX512, NEON, PORTABLE, host_isas
from paceline.backends.cpu.kernels import attention, inputs, matmul, recurrence
from paceline.backends.cpu.layouts import Codes, Layout
from paceline.checkpoint.formats import BLOCK

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
TARGETS = {
    "znver5": (AVX512, X86),
    "icelake-server": (AVX512, X86),
    "haswell": (AVX2, X86),
    "neoverse-n1": (NEON, ARM),
    "cortex-a53": (PORTABLE, ARM),
    "x86-64": (PORTABLE, X86),
}
# By form, and by how the inputs are encoded.
PRODUCTS = {
    AVX512: {"float32": r"vfmadd\d+ps", "int16": "vpdpwssd", "int8": "vpdpbusd"},
    AVX2: {"float32": r"vfmadd\d+ps", "int16": "vpmaddwd", "int8": "vpmaddubsw"},
    NEON: {"float32": "fmla", "int16": r"sm[ul][la]l2?", "int8": "sdot"},
}


def listing(processor, generator, **constants):
    """The assembly text, from the same passes that make the machine code."""
    form, triple = TARGETS[processor]
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    if triple == X86 and not binding.get_process_triple().startswith("x86"):
        pytest.skip("llvmlite reads inline assembly for its own architecture only")
    machine = binding.Target.from_triple(triple).create_target_machine(processor, opt=3)
    machine.emit_object = lambda module: machine.emit_assembly(module).encode()
    text = compiler.generate("kernel", form, generator, constants)
    assembly = compiler.assemble(text, machine).decode()
    # A helper from the compiler's runtime library may not be there when the kernel is loaded.
    assert set(re.findall(r"^\s+(?:callq?|bl)\s+(\S+)", assembly, re.MULTILINE)) <= {"memset"}
    return assembly


def lines_with(pattern, assembly):
    return re.findall(rf"^\s+{pattern}\s.*", assembly, re.MULTILINE)


@pytest.mark.parametrize("codes", get_args(Codes))
@pytest.mark.parametrize("processor", [p for p, (form, _) in TARGETS.items() if form in PRODUCTS])
def test_tiles_multiply_with_the_intended_instruction_at_full_width(processor, codes):
    form, _ = TARGETS[processor]
    layout = Layout(form, codes)
    assembly = listing(processor, matmul.tile, layout=layout, rows=layout.most_rows)
    products = lines_with(PRODUCTS[form][layout.inputs], assembly)
    # Each of FP8's two sums starts with a plain multiplication.
    steps = BLOCK - 2 if codes == "fp8" else BLOCK // layout.group
    assert len(products) >= layout.most_rows * (form.panel // form.lanes) * steps
    if codes == "nvfp4":
        assert len(lines_with(r"(?:vpshufb|tbl)", assembly)) >= 2 * steps
    if form == AVX512:
        assert all("zmm" in line and "ymm" not in line for line in products)


@pytest.mark.parametrize("codes", ["nvfp4", "fp8"])
@pytest.mark.parametrize("processor", [p for p, (form, _) in TARGETS.items() if form == PORTABLE])
def test_small_floats_unpack_with_no_runtime_library(processor, codes):
    assembly = listing(processor, matmul.tile, layout=Layout(PORTABLE, codes), rows=1)
    assert lines_with("retq?", assembly + " ")


@pytest.mark.parametrize("processor", TARGETS)
def test_attention_and_encoding_compile_with_no_runtime_library(processor):
    form, _ = TARGETS[processor]
    kernels = [
        (attention.write_cache, {"head_dim": 24, "half": 4}),
        (attention.softmax, {}),
        (attention.score_tile, {"head_dim": 24, "rows": form.tile_rows}),
        (attention.mix_tile, {"head_dim": 24, "rows": form.tile_rows}),
        *((inputs.encode, {"layout": Layout(form, c), "width": 72}) for c in get_args(Codes)),
    ]
    for generator, constants in kernels:
        assert lines_with("retq?", listing(processor, generator, **constants) + " ")


@pytest.mark.parametrize(("processor", "register"), [("znver5", "zmm"), ("haswell", "ymm")])
def test_the_delta_rule_runs_at_full_width_in_registers(processor, register):
    geometry = {"key_heads": 16, "heads": 48, "key_dim": 128, "value_dim": 128}
    columns = 4 * TARGETS[processor][0].lanes
    assembly = listing(processor, recurrence.delta_step, **geometry, columns=columns)
    products = lines_with(r"vfmadd\d+ps", assembly)
    assert products
    assert all(register in line for line in products)
    assert not re.search(r"mm\d+, -?\d*\(%rsp\)", assembly)


@pytest.mark.parametrize(
    ("missing", "best"), [("", AVX512), ("avx512vnni", AVX2), ("f16c", PORTABLE)]
)
def test_the_fastest_form_that_the_processor_has_comes_first(monkeypatch, missing, best):
    features = {feature: feature != missing for feature in AVX512.features}
    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: features)
    assert (host_isas()[0], host_isas()[-1]) == (best, PORTABLE)
