"""Sweeps of parameters, of which `make test` runs only a few."""

import pytest


def slow(*values):
    """One case of a parametrized test, for `make test-all`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def first_and_slow(cases, first=1):
    """The values of one parameter, with all but the `first` few marked slow."""
    cases = list(cases)
    return [*cases[:first], *map(slow, cases[first:])]
