"""Stands in for an outside service, and prints each receipt that reaches it."""

from http.server import BaseHTTPRequestHandler, HTTPServer


class Receipts(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        print("receipt for", self.rfile.read(int(self.headers["Content-Length"])).decode(), flush=True)
        self.send_response_only(204)
        self.end_headers()


HTTPServer(("127.0.0.1", 9000), Receipts).serve_forever()
