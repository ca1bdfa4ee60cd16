"""The machine at hand: JAX's plugins, the devices, each platform's defaults, and the choice of kernels."""
