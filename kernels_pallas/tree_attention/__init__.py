"""Ragged, paged, tree-masked attention: one op for prefill, decode and verify."""
