"""The Compose cluster, on the images that `scripts/local-images` makes."""

import contextlib
import json
import secrets
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from lab import REPOSITORY, Lab, call, free_port, run, until

USERS = [f"user-{number}" for number in range(6)]
PRICE, MONEY, STOCK = 2, 100, 500


def under_faults(lab: Lab) -> None:
    """Stock and money add up after containers are killed, cut off and restarted under load"""
    project, token, ports = (
        f"ringway{secrets.token_hex(4)}",
        secrets.token_hex(32),
        [free_port(), free_port()],
    )
    variables = {
        "RINGWAY_SECRET": secrets.token_hex(32),
        "RINGWAY_API_TOKEN": token,
        "RINGWAY_IMAGE": "ringway-local/ringway",
        "PYTHON_IMAGE": "ringway-local/tools",
        "HAPROXY_IMAGE": "ringway-local/tools",
        "GATEWAY_PORT": str(ports[0]),
        "API_PORT": str(ports[1]),
    }
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    gateway, api = (f"http://127.0.0.1:{port}" for port in ports)

    def compose(*words: str) -> str:
        return run(
            *program, "-p", project, "-f", REPOSITORY / "deploy/compose.yaml", *words, variables=variables
        )

    lab.callback(compose, "down", "--volumes", "--timeout", "0")
    compose("up", "--detach")
    nodes = [compose("ps", "-q", name).split()[-1] for name in ["n1", "n2", "n3"]]

    def is_whole(node: str) -> bool:
        with contextlib.suppress(RuntimeError):
            return not json.loads(run("docker", "exec", node, "ringway", "status", "--json"))["problems"]
        return False

    def await_whole() -> None:
        until("nothing is wrong", lambda: all(map(is_whole, nodes)), 180, 0.5)

    await_whole()
    assert run("docker", "exec", nodes[0], "id", "-u").strip() != "0"
    until(
        "it is healthy",
        lambda: run("docker", "inspect", "-f", "{{.State.Health.Status}}", nodes[0]).strip() == "healthy",
    )
    done = threading.Event()
    with ThreadPoolExecutor(len(USERS)) as pool:
        shopping = [pool.submit(shop, gateway, user, done) for user in USERS]
        try:
            for fault, cure in [
                (["kill", nodes[0]], ["start", nodes[0]]),
                (
                    ["network", "disconnect", f"{project}_default", nodes[1]],
                    ["network", "connect", "--alias", "n2", f"{project}_default", nodes[1]],
                ),
                (["stop", "--time", "45", nodes[2]], ["start", nodes[2]]),
            ]:
                run("docker", *fault)
                assert (
                    fault[0] != "stop"
                    or run("docker", "inspect", "-f", "{{.State.ExitCode}}", nodes[2]).strip() == "0"
                )
                time.sleep(8)
                run("docker", *cure)
                await_whole()
        finally:
            done.set()
        orders = sum(shopper.result() for shopper in shopping)

    def is_settled() -> bool:
        asked = partial(call, "GET", headers={"Authorization": f"Bearer {token}"})
        states = {saga["state"] for saga in asked(f"{api}/v1/sagas")[1]["sagas"]}
        return states <= {"completed", "compensated"} and asked(f"{api}/v1/queues/receipts")[1]["depth"] == 0

    until("every order has ended", is_settled, 120, 0.5)
    accounts = [call("GET", f"{gateway}/accounts/{user}")[1] for user in USERS]
    sold = [sum(order["apple"] for order in account["shipped"].values()) for account in accounts]
    assert all(account["receipts"] == account["shipped"] for account in accounts), accounts
    assert [account["money"] for account in accounts] == [MONEY - PRICE * count for count in sold], accounts
    assert 0 < sum(sold) == STOCK - call("GET", f"{gateway}/stock")[1]["apple"]
    print(f"{orders} checkouts, and {sum(sold)} apples sold")


def shop(gateway: str, user: str, done: threading.Event) -> int:
    """Returns how many checkouts it made."""
    count = 0
    while not done.wait(1):
        call("POST", f"{gateway}/carts/{user}/apple")
        headers = {"Authorization": user, "Idempotency-Key": str(count)}
        checkout = partial(call, "POST", f"{gateway}/carts/{user}/checkout", None, headers)
        for _ in range(120):
            if checkout()[0] in (200, 422):
                break
            time.sleep(0.5)
        else:
            raise RuntimeError(f"a checkout never got through: {checkout()}")
        count += 1
    return count
