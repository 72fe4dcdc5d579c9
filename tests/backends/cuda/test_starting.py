from types import SimpleNamespace

import pytest
from triton.runtime import _async_compile, build

from paceline.backends.cuda import self_check
from paceline.backends.cuda.runners import Launching
from support.cuda import ADA, DEVICE


def test_a_machine_with_no_c_compiler_is_told_so(tmp_path, monkeypatch):
    """Triton builds its launchers with one."""
    for name in "PACELINE_CACHE", "TRITON_CACHE_DIR", "PATH":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(
        self_check, "find_faults", lambda *_: build.compile_module_from_src("", "a")
    )
    with pytest.raises(self_check.KernelError, match=r"find C compiler.*needs a C compiler.*'cpu'"):
        self_check.check_once(SimpleNamespace(device="cuda:0"), ADA)


def test_compiling_can_start_again_after_it_was_interrupted():
    def interrupted(_):
        raise KeyboardInterrupt

    def work(_):
        _async_compile.active_mode.get().submit("kernel", object, interrupted)

    runner, started = Launching(ADA, DEVICE), []
    with pytest.raises(KeyboardInterrupt):
        runner.compile_kernels(work)
    runner.compile_kernels(started.append)
    assert started
