"""HTTP only: routes, request bodies, event streams and metrics, and the process that they run in."""
