import pytest

from support.cpu import FORMS, cpu_backend


@pytest.fixture(params=FORMS)
def backend(request):
    """The `cpu` back end, once for each instruction-set form."""
    return cpu_backend(request.param)
