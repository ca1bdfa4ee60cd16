"""Constrained output: JSON schemas, regular expressions, EBNF and tool calls, through llguidance."""
