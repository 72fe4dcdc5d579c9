"""Chooses, each round, the guesses that give the most tokens a second."""
