"""Finding a checkpoint, and loading its config, tokenizer and tensors."""
