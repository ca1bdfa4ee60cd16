"""The real engine on a simulated clock, with the models replaced by a trace."""
