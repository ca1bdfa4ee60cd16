"""Sweeps of parameters, of which `make test` runs only a few."""

import pytest


def slow(*values):
    """One case of a parametrized test, for `make test-all`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def exhaustive(*values):
    """One case of a parametrized test, which only `--exhaustive` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def first_and_slow(cases):
    """The values of one parameter, with all but the first marked slow."""
    first, *others = cases
    return [first, *map(slow, others)]
