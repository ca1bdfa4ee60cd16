"""The inputs on which each kernel is checked against its reference, and timed, at start-up."""
