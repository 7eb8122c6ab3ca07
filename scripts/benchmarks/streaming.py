"""Memory while a large body passes through."""

import http.client
import itertools
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lab import MIB, Lab, Settings, print_table

from .contenders import Node, await_ring

PIECE, PIECES = bytes(MIB), 1024


def read_reluctantly(read: Callable[[int], bytes]) -> int:
    """Stalls at first, so that a proxy without backpressure would have to hold the body."""
    time.sleep(2)
    return sum(len(read(MIB)) for _ in range(PIECES))


class BulkApp(BaseHTTPRequestHandler):
    """Reads a gibibyte, and answers with one."""

    protocol_version = "HTTP/1.1"

    def do_PUT(self) -> None:
        self.send_response_only(200 if read_reluctantly(self.rfile.read) == PIECES * MIB else 400)
        self.send_header("Content-Length", str(PIECES * MIB))
        self.end_headers()
        self.wfile.writelines(itertools.repeat(PIECE, PIECES))


def gibibyte(settings: Settings) -> None:
    """Memory that 1 GiB up and 1 GiB down add to each of two hops"""
    with Lab(settings) as lab, ThreadingHTTPServer(("127.0.0.1", 0), BulkApp) as app:
        threading.Thread(target=app.serve_forever, daemon=True).start()
        owner = Node(lab, "owner", app.server_port)
        nodes = [Node(lab, "front", None, [owner]), owner]
        await_ring(nodes, 1)
        before = [node.process.memory("VmRSS") for node in nodes]

        caller = http.client.HTTPConnection("127.0.0.1", nodes[0].port, timeout=60)
        caller.request("PUT", "/", itertools.repeat(PIECE, PIECES), {"Content-Length": str(PIECES * MIB)})
        reply = caller.getresponse()
        if reply.status != 200 or read_reluctantly(reply.read) != PIECES * MIB:
            raise RuntimeError("the body did not arrive whole")
        app.shutdown()

        rows = [
            [node.name, f"{idle:.1f} MiB", f"{node.process.memory() - idle:.1f} MiB"]
            for node, idle in zip(nodes, before, strict=True)
        ]
        print_table(["node", "before", "added at the peak"], rows)
