"""Runs the scheduler's batches on the devices: the model runner, each host's worker, and their programs."""
