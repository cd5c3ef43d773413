"""A web server on loopback that serves one picture, and remembers what it was asked."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote


@contextmanager
def serving(picture):
    """Gives its URL and the (host, path) of each request. `/to/URL` redirects."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.headers["host"], self.path))
            moved = self.path.startswith("/to/") or self.path == "/loop"
            self.send_response(302 if moved else 200 if self.path == "/picture" else 404)
            self.send_header("location", unquote(self.path.removeprefix("/to/")))
            self.end_headers()
            if self.path == "/picture":
                self.wfile.write(picture)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()
