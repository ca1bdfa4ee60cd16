"""One config-driven decoder for every supported family, and the draft heads."""
