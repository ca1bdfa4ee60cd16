"""A server on loopback that answers as a test says."""

import contextlib
import http.server
import json
import socket
import threading


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128  # A client that overflows the usual 5 waits a second to try again.


@contextlib.contextmanager
def mock_server(answer):
    """`answer(path, body)` gives JSON, a list of events to stream, or None for a 404. Yields the URL."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            length = int(self.headers.get("Content-Length", 0))
            reply = answer(self.path, json.loads(self.rfile.read(length)) if length else None)
            self.send_response(404 if reply is None else 200)
            self.end_headers()
            streamed = isinstance(reply, list)
            text = "".join(f"data: {json.dumps(event)}\n\n" for event in reply) if streamed else json.dumps(reply)
            with contextlib.suppress(OSError):
                self.wfile.write(text.encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def closed_port():
    """Yields a loopback address that refuses connections, and that no other test's server can take meanwhile."""
    with socket.socket() as unopened:
        unopened.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unopened.getsockname()[1]}"
