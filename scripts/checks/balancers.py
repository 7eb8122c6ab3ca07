"""The balancers' files in `deploy`, run as they are shipped, in front of stand-ins for three nodes."""

import re
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lab import REPOSITORY, Lab, call, free_port, is_listening, until

DEPLOY = REPOSITORY / "deploy"
FORGED = ["Forwarded", "X-Real-IP"] + [
    f"X-Forwarded-{name}" for name in ["For", "Host", "Proto", "Ssl", "Scheme", "Port", "Prefix"]
]


class Nodes:
    """Three servers that record each request. At `/crash` they close the connection without a reply."""

    def __init__(self, lab: Lab) -> None:
        self.requests: list[str] = []
        requests = self.requests

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.send_header("Set-Cookie", "large=" + "x" * 8000)
                self.end_headers()

            def do_PUT(self) -> None:
                body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
                requests.append(f"{self.requestline}\n{self.headers}{body}")
                if self.path != "/crash":
                    self.do_GET()

            do_DELETE = do_POST = do_PUT

            def log_message(self, *_: object) -> None:
                pass

        self.servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(3)]
        for server in self.servers:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            lab.callback(stop, server)

    def address(self, match: re.Match[str]) -> str:
        return f"127.0.0.1:{self.servers[int(match[1]) - 1].server_port}"


def stop(server: ThreadingHTTPServer) -> None:
    server.shutdown()
    server.server_close()


def start_nginx(lab: Lab, nodes: Nodes, port: int) -> None:
    snippet = re.sub(r"10\.0\.0\.(\d):8080", nodes.address, (DEPLOY / "nginx.conf").read_text())
    included = lab.file(snippet.replace("listen 8080", f"listen 127.0.0.1:{port}"))
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    paths = " ".join(f"{kind}_temp_path {lab.directory}/{kind};" for kind in kinds)
    process = f"daemon off; master_process off; pid {lab.file()}; events {{}}"
    config = lab.file(f"{process} http {{ access_log off; {paths} include {included}; }}")
    lab.start(["nginx", "-e", "stderr", "-c", config])


def start_haproxy(lab: Lab, nodes: Nodes, port: int) -> None:
    config = re.sub(r"n(\d):808\d(?: port 8080)?", nodes.address, (DEPLOY / "haproxy.cfg").read_text())
    config = config.replace("bind :8080", f"bind 127.0.0.1:{port}")
    lab.start(
        ["haproxy", "-db", "-f", lab.file(config.replace("bind :8081", f"bind 127.0.0.1:{free_port()}"))]
    )


def safe(lab: Lab) -> None:
    """nginx and HAProxy never resend a request, pass over a dead node, and pass on no forged header"""
    for start in [start_nginx, start_haproxy]:
        check(lab, start)


def check(lab: Lab, start: Callable[[Lab, Nodes, int], None]) -> None:
    nodes, port = Nodes(lab), free_port()
    url = f"http://127.0.0.1:{port}"
    start(lab, nodes, port)
    until("the balancer listens", lambda: is_listening(port))

    assert call("PUT", f"{url}/", None, dict.fromkeys(FORGED, "forged"))[0] == 200
    seen = nodes.requests.pop().lower()
    assert "forged" not in seen and "x-forwarded-for: 127.0.0.1" in seen, seen

    assert call("POST", f"{url}/", "x" * 2_000_000)[0] == 200, start
    nodes.requests.clear()

    stop(nodes.servers[1])
    for number in range(6):
        assert call("POST", f"{url}/a%2Fb?c", number)[0] == 200, start
        assert re.fullmatch(rf"(?s)POST /a%2Fb\?c .*\n{number}", nodes.requests.pop())

    for method, body in [("PUT", "state"), ("DELETE", None)]:
        assert call(method, f"{url}/crash", body)[0] == 502, start
        assert len(nodes.requests) == 1, (start, nodes.requests)
        nodes.requests.clear()
