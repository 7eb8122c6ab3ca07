"""Three etcd members, and three NATS servers with JetStream, each with its defaults."""

import base64
import json
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lab import Lab, Process, free_port, is_listening, until

from . import wrk

VALUE = "x" * 256


class Etcd:
    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        ports = [(free_port(), free_port()) for _ in range(3)]
        everyone = ",".join(f"e{number}=http://127.0.0.1:{peer}" for number, (peer, _) in enumerate(ports))
        self.members: dict[int, Process] = {}
        for number, (peer_port, port) in enumerate(ports):
            peer, client = f"http://127.0.0.1:{peer_port}", f"http://127.0.0.1:{port}"
            flags = f"""--name e{number} --data-dir {lab.file()}.etcd --initial-cluster {everyone}
                --listen-peer-urls {peer} --initial-advertise-peer-urls {peer}
                --listen-client-urls {client} --advertise-client-urls {client}"""
            self.members[port] = lab.start(["etcd", *flags.split()])
        self.etcdctl = ["etcdctl", "--endpoints=" + ",".join(f"127.0.0.1:{port}" for port in self.members)]
        put = [*self.etcdctl, "put", "a", "b"]
        until("etcd has a leader", lambda: subprocess.run(put, capture_output=True).returncode == 0)

    def leader(self) -> int:
        statuses = json.loads(subprocess.check_output([*self.etcdctl, "endpoint", "status", "-w", "json"]))
        leader = next(s for s in statuses if s["Status"]["leader"] == s["Status"]["header"]["member_id"])
        return int(leader["Endpoint"].rpartition(":")[2])

    def puts(self, connections: int) -> float:
        """Per second over HTTP, through each member in turn."""
        # Eight digits are valid base64 as they stand.
        body = wrk.literal(json.dumps({"key": "%08d", "value": base64.b64encode(VALUE.encode()).decode()}))
        script = wrk.cycle(f'wrk.format("POST", "/v3/kv/put", nil, string.format({body}, n))')
        return wrk.through_each(self.lab, list(self.members), script, connections)


class Nats:
    """One connection. It only counts replies, so that the client costs next to nothing."""

    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.inbox = f"in.{self.socket.getsockname()[1]}"
        self.socket.sendall(f'CONNECT {{"verbose":false}}\r\nSUB {self.inbox} 1\r\n'.encode())

    def message(self, subject: str, payload: str) -> bytes:
        return f"PUB {subject} {self.inbox} {len(payload)}\r\n{payload}\r\n".encode()

    def read(self) -> bytes:
        received = self.socket.recv(1 << 20)
        if not received:
            raise ConnectionError("NATS closed the connection")
        if b"PING\r\n" in received:
            self.socket.sendall(b"PONG\r\n")
        return received

    def ask(self, subject: str, body: object) -> dict[str, Any]:
        self.socket.sendall(self.message(f"$JS.API.{subject}", json.dumps(body) if body else ""))
        received = b""
        while not (b"MSG " in received and received.endswith(b"}\r\n")):
            received += self.read()
        answer: dict[str, Any] = json.loads(received.rsplit(b"\r\n", 2)[1])
        return answer


class JetStream:
    """A file stream with three replicas, and a pull consumer that acknowledges a whole batch at once."""

    def __init__(self, lab: Lab) -> None:
        self.ports, routes = [free_port() for _ in range(3)], [free_port() for _ in range(3)]
        urls = ",".join(f"nats://127.0.0.1:{route}" for route in routes)
        for port, route in zip(self.ports, routes, strict=True):
            flags = f"""-a 127.0.0.1 -p {port} -n s{port} -js -sd {lab.file()}.nats
                --cluster_name bench --cluster nats://127.0.0.1:{route} --routes {urls}"""
            lab.start(["nats-server", *flags.split()])
        until("NATS listens", lambda: all(map(is_listening, self.ports)))
        consumer = {"durable_name": "app", "ack_policy": "all", "max_ack_pending": 100_000}
        self.create("STREAM.CREATE.q", {"name": "q", "subjects": ["q.*"], "num_replicas": 3})
        self.create("CONSUMER.DURABLE.CREATE.q.app", {"stream_name": "q", "config": consumer})

    def create(self, subject: str, body: object) -> None:
        def succeeds() -> bool:
            nats = Nats(self.ports[0])
            nats.socket.settimeout(2)
            return "error" not in nats.ask(subject, body)

        until(f"JetStream takes {subject}", succeeds, pause=0.5)

    def throughput(self, port: int, connections: int, seconds: int) -> wrk.Tally:
        """Publishes batches of 100 for a while, and stops the clock when all are acknowledged."""
        started, done = time.monotonic(), threading.Event()
        with ThreadPoolExecutor(connections + 1) as pool:
            consuming = pool.submit(self.consume, Nats(port), done)
            try:
                count = sum(
                    pool.map(lambda _: self.publish(Nats(port), started + seconds), range(connections))
                )
                watcher = Nats(port)

                def is_drained() -> bool:
                    info = watcher.ask("CONSUMER.INFO.q.app", None)
                    return bool(info["num_pending"] == info["num_ack_pending"] == 0)

                until("JetStream has delivered all", is_drained)
                tally = wrk.Tally(count, time.monotonic() - started)
            finally:
                done.set()
            consuming.result()
        watcher.ask("STREAM.PURGE.q", None)
        return tally

    @staticmethod
    def publish(nats: Nats, deadline: float) -> int:
        starts = range(0, wrk.KEYS, 100)
        batches = [b"".join(nats.message(f"q.{key + n}", VALUE) for n in range(100)) for key in starts]
        sent = 0
        while time.monotonic() < deadline:
            nats.socket.sendall(batches[sent % len(batches)])
            sent, acknowledgements = sent + 1, b""
            while acknowledgements.count(b'"seq"') < 100:
                acknowledgements += nats.read()
            if b'"error"' in acknowledgements:
                raise RuntimeError(f"JetStream refused a publish: {acknowledgements[:300]!r}")
        return sent * 100

    @staticmethod
    def consume(nats: Nats, done: threading.Event) -> None:
        nats.socket.settimeout(0.2)
        pull, wanted, rest = nats.message("$JS.API.CONSUMER.MSG.NEXT.q.app", "100"), 0, b""
        while not done.is_set():
            while wanted < 2400:
                nats.socket.sendall(pull)
                wanted += 100
            try:
                whole, end, rest = (rest + nats.read()).rpartition(b"x\r\n")
            except TimeoutError:
                continue
            if end:
                wanted -= whole.count(b"$JS.ACK.")
                subject = whole[whole.rindex(b"$JS.ACK.") :].split(b" ", 1)[0]
                nats.socket.sendall(b"PUB " + subject + b" 0\r\n\r\n")
        nats.socket.close()
