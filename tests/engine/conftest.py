from support.engines import drafted, drafts, plain  # noqa: F401
