"""`spectre convert`, which turns a Hugging Face checkpoint into an Orbax one."""
