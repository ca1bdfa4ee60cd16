"""What the CPU's kernels share: their build, their threads, vectors, and XLA's calling convention."""
