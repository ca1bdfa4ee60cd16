"""HTTP only: routes, request bodies, event streams and metrics."""
