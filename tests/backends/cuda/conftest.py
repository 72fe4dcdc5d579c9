"""These tests run natively on a GPU, and under Triton's interpreter where there is none."""

import pytest

pytest.importorskip("triton")

from support.graphs import graphs  # noqa: F401 (a fixture)
from support.interpreter import mended_interpreter  # noqa: F401 (a fixture)
