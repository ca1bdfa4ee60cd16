"""Speculative decoding: the sources of drafts, and the choice of how many draft tokens each round verifies."""
