"""Whether a model will fit, and compile, on hardware that is not here."""
