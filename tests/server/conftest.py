from contextlib import ExitStack

import pytest

from support.engines import drafted, drafts, load, plain  # noqa: F401
from support.servers import gated, serving


@pytest.fixture
def serve():
    """`serve(llm, **settings)` starts a server that lasts for the test."""
    with ExitStack() as stack:
        yield lambda llm, **settings: stack.enter_context(serving(llm, **settings))


@pytest.fixture(scope="session")
def with_draft(tiny_target, drafts):  # noqa: F811
    """A server whose draft is often right, and often wrong."""
    with serving(load(tiny_target, drafts["sibling"], {"num_speculative_tokens": 4})) as served:
        yield served


@pytest.fixture(scope="session")
def both(tiny_target, with_draft):
    """A server without a draft, and one with."""
    with serving(load(tiny_target)) as without:
        yield without, with_draft


@pytest.fixture
def held(serve, tiny_target):
    """Gives a server of its own, and a gate through which its engine takes each step."""
    with ExitStack() as stack:

        def start(options=None, **settings):
            llm = load(tiny_target, **options or {})
            return serve(llm, **settings), stack.enter_context(gated(llm))

        yield start
