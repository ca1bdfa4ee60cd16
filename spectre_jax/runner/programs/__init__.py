"""The functions that get compiled for the devices, each declared as a `Program`.

A step is `select` if it has drafts, then `prepare`, `forward`, `logits` and `sample`, queued with no wait between them.
They are apart so that the decoder compiles once for each count of tokens, and not again for each count of candidates or
of logit rows, and so that penalties and masks can come in between.
"""
