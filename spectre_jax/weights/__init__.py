"""Finding a checkpoint, loading its config, tokenizer and tensors, and replacing a served model's weights."""
