"""Turns the options of `LLM` into an engine: checks them, picks a draft, plans memory, loads."""
