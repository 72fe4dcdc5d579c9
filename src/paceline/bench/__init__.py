"""Measuring: plain against speculative decoding, and either against other servers."""
