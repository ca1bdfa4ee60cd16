"""The HTTP server and the process that it runs in. `api` has the routes, and `http` the plumbing under them."""
