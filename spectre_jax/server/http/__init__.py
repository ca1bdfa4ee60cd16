"""HTTP itself, whatever the API: reading bodies, writing answers and streams, errors, access rules and metrics."""
