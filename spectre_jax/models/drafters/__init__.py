"""Drafters on the target's own devices. Each kind is a file that implements `LocalDrafter`."""
