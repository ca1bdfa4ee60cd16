"""The model runner: compiled programs, their inputs, buckets and kernel autotuning."""
