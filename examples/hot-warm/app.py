"""Keeps a running total of orders in memory, and sends a receipt for each.

The app never asks whether it leads. It passes on `Ringway-Source`, and the output gate does the rest.
"""

import json
import os
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

RECEIPTS = os.environ["RINGWAY_API_URL"] + "/v1/services/receipts/"
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Orders(BaseHTTPRequestHandler):
    total = 0

    def do_POST(self) -> None:
        amount = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not amount.strip().isdigit():
            self.send_error(400, "The body must be a whole number")
            return
        Orders.total += int(amount)
        marks = {"Ringway-Role": "primary", "Ringway-Source": self.headers["Ringway-Source"]}
        direct.open(urllib.request.Request(RECEIPTS, amount, marks)).close()
        self.do_GET()

    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"app": os.environ["RINGWAY_NAME"], "total": Orders.total}).encode())


HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Orders).serve_forever()
