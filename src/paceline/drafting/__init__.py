"""Guessing tokens: the tree, and the drafters that say what may follow each of its nodes."""
