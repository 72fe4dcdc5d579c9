import pytest

from support.cpu import REFERENCE, cpu_backend


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    return REFERENCE if request.param == "reference" else cpu_backend()
