"""Shared-noise sampling, penalties, grammars and tree acceptance."""
