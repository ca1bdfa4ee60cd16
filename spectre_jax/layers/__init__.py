"""The layers that models are built from: attention, experts, linear layers and norms."""
