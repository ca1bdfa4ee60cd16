"""SPECTRE's threshold, the tuner and their estimates. It uses no JAX, network or clock."""
