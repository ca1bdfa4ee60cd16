"""What `spectre bench`, `spectre compare` and `spectre check` measure with: load, datasets, reports and plots."""
