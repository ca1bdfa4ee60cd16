"""The matmul that XLA lacks on a CPU: float32 rows by bfloat16 or int8 weights, packed as they load."""
