"""The decoder, the families that it serves, and the drafters that run on a target's own devices."""
