"""The `spectre` command: its flags, a module for each of its commands, and recipes that start it on a cluster."""
