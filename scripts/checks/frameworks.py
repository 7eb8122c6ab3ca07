"""Real frameworks and their clients. Each is called through a node that does not own the key."""

import itertools
import json
import queue
import re
import signal
import sys
from pathlib import Path
from typing import Any

import grpc
import requests
import socketio

from lab import Lab, call, run, until

APPS = Path(__file__).parent / "apps"


class Cluster:
    """Two nodes, each beside the app. Requests enter at n1, and `key` belongs to n2."""

    def __init__(self, lab: Lab, config: str, *app: object) -> None:
        log, variables = lab.file(), {"TMPDIR": str(lab.directory), "PYTHONDONTWRITEBYTECODE": "1"}
        command = [lab.settings.ringway, "dev", "--nodes=2", "--any-ports", "--config", lab.file(config)]
        dev = lab.start([*command, "--", sys.executable, *app], variables=variables, log=log)
        lab.callback(dev.popen.wait)
        lab.callback(dev.signal, signal.SIGINT)
        until("the cluster is up", lambda: "Ctrl-C" in log.read_text())
        (self.gateway, self.api), (self.other_gateway, _) = re.findall(
            r"(?m)^n\d +(http\S+) +(http\S+)", log.read_text()
        )[:2]
        self.key = next(f"k{number}" for number in range(99) if self.owner(f"k{number}") == "n2")

    def owner(self, key: str) -> str:
        return str(call("GET", f"{self.api}/v1/owners?key={key}")[1]["owners"][0])


def gunicorn(app: str) -> list[str]:
    """It listens at `PORT`, on every interface unless it is told otherwise."""
    launch = "import os; os.execlp('gunicorn', 'gunicorn', '-b', '127.0.0.1:' + os.environ['PORT'], *{!r})"
    return ["-c", launch.format(["--threads=4", f"--pythonpath={APPS}", app])]


def httpbin(lab: Lab) -> None:
    """httpbin under gunicorn: forged headers, preflights, redirects and forms with an idempotency key"""
    route = "routes.all = { path = '/', key = 'header:X-Team', idempotency = { caller = 'none' } }"
    cluster = Cluster(lab, route, *gunicorn("httpbin:app"))
    session, url = requests.Session(), cluster.gateway
    session.headers["X-Team"] = cluster.key

    forged = {"Forwarded": "for=forged", "X-Real-IP": "forged", "X-Forwarded-Ssl": "on"}
    reply = session.get(f"{url}/anything?show_env=1", headers=forged)
    assert reply.ok and reply.headers["Ringway-Owner"] == "n2" and "forged" not in reply.text, reply.text
    assert session.get(f"{url}/gzip").json()["gzipped"]
    assert len(session.get(f"{url}/stream/5").text.splitlines()) == 5

    asking = {"Origin": "https://other.example", "Access-Control-Request-Method": "PUT"}
    preflight = requests.options(f"{url}/put", headers=asking)
    assert preflight.headers["Access-Control-Allow-Origin"] == asking["Origin"], preflight.text

    for is_repeat in [False, True]:
        form = session.post(f"{url}/post", files={"note": b"hello"}, headers={"Idempotency-Key": "form"})
        moved = session.post(
            f"{url}/redirect-to?url=/post&status_code=307", json=7, headers={"Idempotency-Key": "moved"}
        )
        assert (form.json()["files"], moved.json()["json"]) == ({"note": "hello"}, 7)
        assert [reply.headers.get("Idempotent-Replayed") == "true" for reply in [form, moved]] == [
            is_repeat
        ] * 2


def grpcio(lab: Lab) -> None:
    """grpcio on an actor route: statuses, deadlines, a two-way stream and Ringway's own refusals"""
    config = "app.protocol = 'http2'\nroutes.cart = { path = '/Cart', mode = 'actor', key = 'header:cart' }"
    cluster = Cluster(lab, config, APPS / "grpc_app.py")
    channel = lab.enter_context(grpc.insecure_channel(cluster.gateway.removeprefix("http://")))
    cart = [("cart", cluster.key)]

    def failure(method: str, metadata: list[tuple[str, str]]) -> tuple[str, str]:
        error = channel.unary_unary(f"/Cart/{method}").future(b"", metadata=metadata, timeout=30).exception()
        return error.code().name, error.details()

    assert failure("refuse", cart) == ("NOT_FOUND", "no such cart")
    assert failure("refuse", [])[0] == "INVALID_ARGUMENT"

    # The open stream holds the cart's turn, so the next call waits in the mailbox.
    messages = queue.Queue[bytes]()
    chat = channel.stream_stream("/Cart/chat")(iter(messages.get, b""), metadata=cart, timeout=30)
    messages.put(b"ping")
    assert next(chat) == b"PING"
    waiting = channel.unary_unary("/Cart/remaining").future(b"", metadata=cart, timeout=30)
    until("the call has waited a second", lambda: waiting.time_remaining() < 29)
    messages.put(b"")
    assert 20 < float(waiting.result()) < 29.6, waiting.result()

    code, details = failure("crash", cart)
    assert code == "UNKNOWN" and "may have been acted on" in details, (code, details)


def socket_io(lab: Lab) -> None:
    """Socket.IO keeps its session by affinity, with long polls through either node and with a WebSocket"""
    cluster = Cluster(lab, "routes.all = { path = '/', key = 'affinity' }", APPS / "socketio_app.py")
    gateways = itertools.cycle([cluster.gateway, cluster.other_gateway])

    class Balanced(requests.Session):
        def request(self, method: Any, url: Any, *arguments: Any, **options: Any) -> requests.Response:  # noqa: ANN401
            return super().request(
                method, url.replace(cluster.gateway, next(gateways)), *arguments, **options
            )

    for transports in [["polling"], ["polling", "websocket"]] * 3:
        session = Balanced()
        client = socketio.Client(http_session=session, reconnection=False)
        client.connect(cluster.gateway, transports=transports, wait_timeout=30)
        owner = cluster.owner(session.cookies["ringway_affinity"])
        assert [client.call("where", timeout=30) for _ in range(3)] == [owner] * 3
        assert client.transport() == transports[-1]
        # Otherwise the client may wait for its last long poll to time out.
        client.eio.disconnect(abort=True)


def django(lab: Lab) -> None:
    """Django with `ALLOWED_HOSTS`: health checks, a first visit, a form with its CSRF cookie, and a queue"""
    route = "routes.form = { path = '/form', key = 'cookie:csrftoken' }\n"
    app, cluster_config = gunicorn("django_app:application"), "app.health_path = '/healthz'\n" + route
    cluster = Cluster(lab, f"app.host = 'shop.example'\n{cluster_config}", *app)
    host = {"Host": "shop.example"}
    while True:
        first = requests.get(f"{cluster.gateway}/form/", headers=host)
        if cluster.owner(cookie := first.cookies["csrftoken"]) == "n2":
            break
    fields = {"csrfmiddlewaretoken": first.json()["token"], "note": "hello"}
    reply = requests.post(
        f"{cluster.gateway}/form/", fields, headers={**host, "Cookie": f"csrftoken={cookie}"}
    )
    assert (reply.json()["note"], reply.headers["Ringway-Owner"]) == ("hello", "n2")

    receipts = f"{cluster.api}/v1/queues/receipts"
    assert call("PUT", receipts, {"path": "/internal/receipts"})[0] == 201
    assert call("POST", f"{receipts}/events", {"key": cluster.key, "data": 1})[0] == 202
    until("Django has the event", lambda: call("GET", receipts)[1]["totals"]["delivered"] == 1)

    with Lab(lab.settings) as other:
        cluster = Cluster(other, route, *app)
        receipts = f"{cluster.api}/v1/queues/receipts"
        call("PUT", receipts, {"path": "/internal/receipts"})
        call("POST", f"{receipts}/events", {"key": cluster.key, "data": 1})

        def names_the_setting() -> bool:
            problems = json.loads(run(lab.settings.ringway, "status", "--json", "--api", cluster.api))[
                "problems"
            ]
            return any("Bad Request (400)" in problem and "[app] host" in problem for problem in problems)

        until("status names `[app] host`", names_the_setting, pause=0.2)
