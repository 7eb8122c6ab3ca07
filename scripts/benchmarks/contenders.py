"""Ringway, nginx and HAProxy, each set up to hash a key and keep its upstream connections alive."""

import http.client
import json
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab import CONTENDER_CORE, LOAD_CORE, Lab, Process, free_port, is_listening, until

from .relay import Relays

SECRET = "a secret that only this benchmark uses"


@dataclass
class Server:
    process: Process
    port: int


class Node(Server):
    """A Ringway node with default settings and a secret. It can be started again on the same ports."""

    def __init__(
        self,
        lab: Lab,
        name: str,
        app: int | None,
        seeds: Sequence["Node"] = (),
        config: str = "",
        core: int | None = CONTENDER_CORE,
        expect: int = 0,
        relays: Relays | None = None,
    ) -> None:
        self.lab, self.name, self.core = lab, name, core
        self.port, self.api, self.peer = free_port(), free_port(), free_port()
        self.flags = [f"--name={name}", f"--config={lab.file(config)}"]
        self.data = Path(f"{lab.file()}.data")
        self.flags += [f"--expect={expect}", f"--data-dir={self.data}"] if expect else ["--no-store"]
        self.advertised, self.variables = self.peer, {"RINGWAY_SECRET": SECRET}
        if relays:
            self.advertised, self.variables = free_port(), {}
            relays.add(self.advertised, self.peer)
            self.flags.append(f"--advertise=127.0.0.1:{self.advertised}")
        for flag, port in [("listen", self.port), ("api-listen", self.api), ("peer-listen", self.peer)]:
            self.flags.append(f"--{flag}=127.0.0.1:{port}")
        self.flags += [f"--app=http://127.0.0.1:{app}"] if app else []
        self.start(seeds)

    def start(self, seeds: Sequence["Node"]) -> None:
        joins = [f"--join=127.0.0.1:{seed.advertised}" for seed in seeds]
        command = [self.lab.settings.ringway, "serve", *self.flags, *joins]
        self.process = self.lab.start(command, self.core, self.variables)
        until(f"{self.name} serves", lambda: self.ask("/v1/cluster"))

    def ask(self, target: str) -> dict[str, Any]:
        answer: dict[str, Any] = json.loads(fetch(self.api, target))
        return answer

    def tell(self, method: str, target: str, body: object = None) -> dict[str, Any]:
        answer: dict[str, Any] = json.loads(fetch(self.api, target, json.dumps(body or {}), method) or "{}")
        if "code" in answer:
            raise RuntimeError(f"{method} {target} failed: {answer}")
        return answer

    def ring_size(self) -> int:
        return int(self.ask("/v1/cluster")["ring_members"])


def fetch(port: int, target: str, post: str | None = None, method: str = "POST") -> bytes:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=15)
    try:
        connection.request(method if post else "GET", target, post)
        return connection.getresponse().read()
    finally:
        connection.close()


def await_ring(nodes: Sequence[Node], size: int) -> float:
    return until(f"every ring has {size} members", lambda: all(node.ring_size() == size for node in nodes))


def certificate(lab: Lab) -> Path:
    """A key and a certificate in one file, which is its own authority."""
    path = lab.file()
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=peer -keyout /dev/stdout"
    path.write_bytes(subprocess.run(request.split(), capture_output=True, check=True).stdout)
    return path


def run_nginx(lab: Lab, port: int, http: str, core: int | None, modules: Sequence[Path] = ()) -> Server:
    temporary = "".join(
        f"{kind}_temp_path {lab.directory};" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    )
    config = lab.file(f"""
        {"".join(f"load_module {module};" for module in modules)}
        daemon off; master_process off; pid {lab.file()};
        events {{ worker_connections 8192; }}
        http {{ access_log off; keepalive_requests 1000000000; client_body_buffer_size 1m;
            client_max_body_size 0; {temporary} {http} }}
    """)
    return started(lab.start(["nginx", "-e", "stderr", "-c", config], core), port)


def static_app(lab: Lab) -> Server:
    """Answers everything with 256 bytes."""
    port = free_port()
    server = f"server {{ listen 127.0.0.1:{port}; location / {{ return 200 '{'x' * 256}'; }} }}"
    return run_nginx(lab, port, server, LOAD_CORE)


def nginx(lab: Lab, upstream: int, tls_in: Path | None = None, tls_out: Path | None = None) -> Server:
    """The second of a chain (`tls_in`) neither hashes nor adds headers, as Ringway's does not."""
    port = free_port()
    accept = connect = first_hop = balance = ""
    if tls_in:
        accept = f"""ssl_protocols TLSv1.3; ssl_certificate {tls_in}; ssl_certificate_key {tls_in};
            ssl_client_certificate {tls_in}; ssl_verify_client on;
            ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256;"""
    else:
        balance = "hash $http_ringway_key consistent;"
        first_hop = """proxy_set_header X-Forwarded-For $remote_addr;
            proxy_set_header X-Forwarded-Proto $scheme; proxy_set_header X-Forwarded-Host $http_host;"""
    if tls_out:
        connect = f"""proxy_ssl_protocols TLSv1.3;
            proxy_ssl_certificate {tls_out}; proxy_ssl_certificate_key {tls_out};"""
    http = f"""
        upstream next {{
            {balance} server 127.0.0.1:{upstream}; keepalive 128; keepalive_requests 1000000000;
        }}
        server {{
            listen 127.0.0.1:{port} {"ssl" if tls_in else ""}; {accept}
            location / {{
                proxy_pass {"https" if tls_out else "http"}://next; {connect} {first_hop}
                proxy_http_version 1.1; proxy_set_header Connection ""; proxy_set_header Host $http_host;
            }}
        }}"""
    return run_nginx(lab, port, http, CONTENDER_CORE)


def run_haproxy(lab: Lab, bind_options: str, lines: Sequence[str], core: int | None) -> Server:
    port = free_port()
    opening = ["global", "nbthread 1", "maxconn 8000", "ssl-default-bind-ciphersuites TLS_AES_128_GCM_SHA256"]
    opening += ["listen proxy", "mode http", "timeout connect 2s", "timeout client 60s", "timeout server 60s"]
    config = lab.file("\n".join([*opening, f"bind 127.0.0.1:{port} {bind_options}", *lines, ""]))
    return started(lab.start(["haproxy", "-db", "-f", config], core), port)


def haproxy(lab: Lab, upstream: int, tls_in: Path | None = None, tls_out: Path | None = None) -> Server:
    connect = f"ssl crt {tls_out} ca-file {tls_out}" if tls_out else ""
    lines = ["http-reuse always", f"server next 127.0.0.1:{upstream} {connect}"]
    if tls_in:
        return run_haproxy(lab, f"ssl crt {tls_in} ca-file {tls_in} verify required", lines, CONTENDER_CORE)
    lines += ["balance hdr(Ringway-Key)", "hash-type consistent", "option forwardfor"]
    lines += ["http-request set-header X-Forwarded-Proto http"]
    lines += ["http-request set-header X-Forwarded-Host %[req.hdr(host)]"]
    return run_haproxy(lab, "", lines, CONTENDER_CORE)


def started(process: Process, port: int) -> Server:
    until(f"{process.popen.args!r} listens", lambda: is_listening(port))
    return Server(process, port)
