"""The gRPC links between a target and a drafter, and between the hosts of one model."""
