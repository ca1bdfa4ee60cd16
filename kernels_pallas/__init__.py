"""Kernels: a folder for each op, with its API, its reference and its back ends."""
