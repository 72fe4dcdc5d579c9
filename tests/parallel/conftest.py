from support.ranks import load_split, shared_team  # noqa: F401
