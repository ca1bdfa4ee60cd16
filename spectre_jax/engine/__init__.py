"""The step loop, the thread that runs it, and start-up."""
