"""`spectre check`: what works on this machine, and how fast, on random weights."""
