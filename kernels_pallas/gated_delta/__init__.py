"""The gated delta rule over a ragged batch of token trees, with one state for each sequence."""
