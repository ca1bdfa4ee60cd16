"""Text in and text out: chat templates, tokenising, text streams, and the parsers of tool calls and thinking."""
