"""The addition to the residual stream, fused with the RMSNorm that follows it."""
