import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import save_file
from torch.testing import assert_close

from paceline.backends.cpu import compiler, drivers, packing
from paceline.backends.cpu.backend import CpuBackend
from paceline.backends.cpu.isa import PORTABLE
from paceline.checkpoint.matrix import MatrixSource
from paceline.checkpoint.source import Checkpoint
from support.ops import apply, matrix_source, noise
from support.quantized import quantized_source


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path):
    return matrix_source(tmp_path, noise(300, 512), noise(300, 512, seed=1))


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def packed(source, form=None):
    """As a new launch would load it."""
    return CpuBackend(1, form).load_matrix(source).data.copy()


def check_a_kernel():
    x = noise(2, 5)
    assert_close(apply(CpuBackend(1), lambda ops, x: x, x), [x])


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: pytest.fail(f"{name} was called"))


def test_a_second_launch_neither_packs_nor_compiles(monkeypatch, source):
    first = packed(source)
    check_a_kernel()
    forbid(monkeypatch, MatrixSource, "read")
    forbid(monkeypatch, compiler, "assemble")
    assert np.array_equal(packed(source), first)
    check_a_kernel()


@pytest.mark.parametrize("kind", ["nvfp4", "fp8_block"])
def test_a_second_launch_finds_the_factors_too(monkeypatch, tmp_path, kind):
    source, _ = quantized_source(tmp_path / "model", noise(300, 512), kind)
    first = CpuBackend(1).load_matrix(source)
    forbid(monkeypatch, MatrixSource, "blocks")
    second = CpuBackend(1).load_matrix(source)
    assert first.factors.any()
    assert np.array_equal(second.factors, first.factors)
    assert np.array_equal(second.data, first.data)


def test_each_matrix_format_and_form_has_its_own_entry(monkeypatch, tmp_path, source):
    variants = [
        (replace(source, names=names, quantization=quantization), form)
        for names in (source.names, source.names[::-1])
        for quantization in (None, "q8_0", "q4_0")
        for form in (None, PORTABLE)
    ]
    shared = [packed(*variant) for variant in variants]
    for index, variant in enumerate(variants):
        monkeypatch.setenv("PACELINE_CACHE", str(tmp_path / f"empty{index}"))
        assert np.array_equal(shared[index], packed(*variant))


def test_a_changed_checkpoint_is_packed_again(source):
    before, folder = packed(source), source.checkpoint.folder
    file = folder / "model.safetensors"
    written = file.stat().st_mtime_ns
    save_file({name: noise(300, 512, seed=2) for name in source.names}, file)
    os.utime(file, ns=(written, written + 10**9))  # some file systems keep coarse times
    assert not np.array_equal(packed(replace(source, checkpoint=Checkpoint.open(folder))), before)


def test_a_folder_of_links_shares_the_packed_weights(monkeypatch, tmp_path, source):
    first, links = packed(source), tmp_path / "links"
    links.mkdir()
    for name in ("config.json", "model.safetensors"):
        (links / name).symlink_to(source.checkpoint.folder / name)
    forbid(monkeypatch, MatrixSource, "read")
    assert np.array_equal(packed(replace(source, checkpoint=Checkpoint.open(links))), first)


def test_a_new_layout_replaces_the_old_one(monkeypatch, cache, source):
    packed(source)
    [old] = files_in(cache / "weights")
    monkeypatch.setattr(packing, "_LAYOUT_VERSION", 0)
    packed(source)
    [new] = files_in(cache / "weights")
    assert new != old


def test_changed_code_is_compiled_again(monkeypatch, cache):
    check_a_kernel()
    count = len(files_in(cache))
    monkeypatch.setattr(compiler, "source_version", lambda: "another")
    check_a_kernel()
    assert len(files_in(cache)) == 2 * count > 0


@pytest.mark.parametrize("size", [0, 1000])
def test_truncated_weights_are_packed_again_and_replaced(cache, source, size):
    first = packed(source)
    [file] = files_in(cache / "weights")
    whole = file.read_bytes()
    os.truncate(file, size)
    assert np.array_equal(packed(source), first)
    assert file.read_bytes() == whole


def test_a_truncated_kernel_is_compiled_again():
    """In a process of its own, since LLVM ends one that gives it damaged code."""
    script = (
        "import os, pathlib\n"
        "from paceline.backends.cpu import compiler, disk_cache, isa\n"
        "from paceline.backends.cpu.kernels import rows\n"
        "folder = pathlib.Path(os.environ['PACELINE_CACHE'])\n"
        "for size in 0, 200, None:\n"
        "    launch = compiler.Compiler(isa.PORTABLE, disk_cache.DiskCache(folder))\n"
        "    assert launch.address(rows.copy, width=5)\n"
        "    [file] = [path for path in folder.rglob('*') if path.is_file()]\n"
        "    file.write_bytes(file.read_bytes()[:size])\n"
    )
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert child.returncode == 0, child.stderr


def test_a_second_launch_loads_every_driver_without_numba(cache):
    """Numba takes long to import, and LLVM ends a process whose code needs a missing symbol."""
    names = [name for name, value in vars(drivers).items() if hasattr(value, "cache_info")]
    first = CpuBackend(1).compiler
    assert len({first.driver(name) for name in names}) == 8
    script = (
        "import sys, pathlib\n"
        "sys.modules['numba'] = None\n"
        "from paceline.backends.cpu import compiler, disk_cache, isa\n"
        f"folder = disk_cache.DiskCache(pathlib.Path({str(cache)!r}))\n"
        "launch = compiler.Compiler(isa.host_isas()[0], folder)\n"
        f"assert all(launch.driver(name) for name in {names})\n"
    )
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert child.returncode == 0, child.stderr
    for name in names:
        code = first.cache.load_checked(f"{first.folder}/driver_{name}")
        assert not re.search(rb"numba_|NRT_|Py[A-Z]", code), name


@pytest.mark.parametrize("obstacle", ["file", "x" * 300], ids=["unwritable", "unreadable"])
def test_an_unusable_folder_costs_one_warning(monkeypatch, tmp_path, source, caplog, obstacle):
    expected = packed(source)
    (tmp_path / "file").touch()  # unlike permissions, this stops root too
    monkeypatch.setenv("PACELINE_CACHE", str(tmp_path / obstacle / "cache"))
    backend, x = CpuBackend(1), noise(2, 5)
    assert np.array_equal(backend.load_matrix(source).data, expected)
    assert_close(apply(backend, lambda ops, x: x, x), [x])
    [warning] = caplog.messages
    assert "PACELINE_CACHE" in warning


def test_a_write_that_fails_leaves_nothing_behind(monkeypatch, cache, source):
    def disk_full(_descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    assert packed(source).any()
    assert files_in(cache) == []
