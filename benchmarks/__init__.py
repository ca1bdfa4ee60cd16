"""The experiments behind docs/performance.md. They run from a checkout, and are not in the wheel."""
