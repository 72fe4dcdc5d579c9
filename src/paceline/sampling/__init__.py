"""Choosing tokens: settings, filters, shared noise, and the verification of guesses."""
