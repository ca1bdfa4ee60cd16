"""What `spectre bench`, `check`, `preflight` and `simulate` do."""
