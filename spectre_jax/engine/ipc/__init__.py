"""The messages between an engine and its front end, in one process or across two."""
