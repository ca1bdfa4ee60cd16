"""Admission, preemption, KV pages and the prefix cache. It uses no JAX, network or clock."""
