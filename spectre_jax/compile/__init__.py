"""Compiles programs ahead of time, and keeps them on disk."""
