"""Internal. Kernels: a folder per op, with its API, its reference and a file per back end."""
