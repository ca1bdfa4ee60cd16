"""What the GPU kernels share. They are written in Mosaic GPU, and only their copies and products differ by card."""
