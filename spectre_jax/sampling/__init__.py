"""Shared-noise sampling, penalties, logprobs and tree acceptance, on the device."""
