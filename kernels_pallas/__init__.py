"""Kernels: a folder for each op, with its API, its reference and a file for each back end."""
