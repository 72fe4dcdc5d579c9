"""Makes a name from a user's file or option safe to show."""


def printable(name: str) -> str:
    """Spells out control characters, which a terminal would obey and a font cannot draw."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in name)
