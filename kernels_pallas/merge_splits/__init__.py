"""Merges the softmax states of attention's splits, and unpacks its rows."""
