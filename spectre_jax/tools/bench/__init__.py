"""What `spectre bench` and `spectre compare` measure with: load, datasets, reports and plots."""
