"""Rounds that run wholly on a GPU: the host fixes their shape, and walks what comes back."""
