import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from paceline.backends.cuda import kernels
from support.cuda import AMPERE, HOPPER, TURING, VOLTA

CARDS = [HOPPER, AMPERE, TURING, VOLTA]


@pytest.fixture(scope="module")
def compilations():
    """Each in a process of its own, since this one may have Triton in interpreter mode."""
    script = Path(__file__).with_name("compile_for.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}

    def compile_for(card):
        command = [sys.executable, script, card.name]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(CARDS, pool.map(compile_for, CARDS), strict=True))


def test_every_kernel_compiles_and_fits_each_generation(compilations):
    sources = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"launch\(\s*(_\w+)", sources))
    for card, finished in compilations.items():
        assert finished.returncode == 0, finished.stderr
        names, shared_memory = zip(*json.loads(finished.stdout), strict=True)
        assert set(names) == launched - ({"_scale_into_fp16"} if card.has_bf16 else set())
        assert max(shared_memory) <= card.shared_memory
