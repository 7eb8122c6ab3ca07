"""A shop with no database, no lock and no Ringway library.

Carts, accounts and the warehouse are actors. A checkout starts a saga, whose last step sends a receipt
through a queue. Nobody logs in, and what the actors remember is never trimmed.
"""

import copy
import hashlib
import json
import os
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import quote, unquote

Json = dict[str, Any]

PRICES = {"apple": 2, "pear": 3}
NEW: dict[str, Json] = {
    "cart": {"items": {}, "orders": {}},
    "account": {"held": {"money": 100}, "calls": {}, "shipped": {}, "receipts": {}},
    "warehouse": {"held": {"apple": 500, "pear": 500}, "calls": {}},
}
TOKEN = {"Authorization": "Bearer " + os.environ.get("RINGWAY_API_TOKEN", "")}
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Refusal(Exception):
    """A business failure, which a saga does not retry."""


def ringway(method: str, path: str, body: Json | None = None) -> Json:
    url, data = f"{os.environ['RINGWAY_API_URL']}/v1/{path}", json.dumps(body).encode() if body else None
    with direct.open(urllib.request.Request(url, data, TOKEN, method=method), timeout=20) as reply:
        answer: Json = json.load(reply)
        return answer


def load(actor: str, key: str) -> Json:
    saved = ringway("GET", f"actors/{actor}/{quote(key, safe='')}")
    return {"state": saved["state"] or copy.deepcopy(NEW[actor]), "version": saved["version"]}


def order_plan(user: str, items: Json) -> Json:
    total = sum(PRICES[item] * count for item, count in items.items())

    def taking(name: str, actor: str, key: str, amounts: Json) -> Json:
        take, give_back = (
            {"path": f"/internal/{actor}/{verb}", "key": key} for verb in ["take", "give-back"]
        )
        return {"name": name, "input": amounts, "action": take, "compensation": give_back}

    # Shipping cannot be undone, so it comes last and is tried for as long as it takes.
    ship = {"path": "/internal/account/ship", "key": user}
    steps = [
        taking("reserve", "warehouse", "main", items),
        taking("charge", "account", user, {"money": total}),
        {"name": "ship", "input": items, "action": ship, "retry": {"max_attempts": 1_000_000}},
    ]
    return {"steps": steps}


class Shop(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    @contextmanager
    def turn(self, actor: str, key: str, send: list[Json] | None = None) -> Iterator[Json]:
        """Ringway runs one request for a key at a time, and commits its save only if it succeeds."""
        state = load(actor, key)["state"]
        yield state
        save = {"state": state, "turn": self.headers["Ringway-Turn"], "send": send or []}
        ringway("PUT", f"actors/{actor}/{quote(key, safe='')}", save)

    def route(self, body: Json) -> object:
        match [self.command, *map(unquote, self.path.strip("/").split("/"))]:
            case ["GET", "carts", user]:
                return load("cart", user)["state"]["items"]
            case ["GET", "accounts", user]:
                account = load("account", user)["state"]
                return {**account["held"], "shipped": account["shipped"], "receipts": account["receipts"]}
            case ["GET", "stock"]:
                return load("warehouse", "main")["state"]["held"]
            case ["POST", "carts", user, item] if item in PRICES:
                with self.turn("cart", user) as cart:
                    cart["items"][item] = cart["items"].get(item, 0) + 1
                return cart["items"]
            case ["POST", "carts", user, "checkout"]:
                return self.check_out(user)
            case ["POST", "internal", actor, "take"]:
                return self.take(actor, body["key"], body["input"])
            case ["POST", "internal", actor, "give-back"]:
                with self.turn(actor, body["key"]) as state:
                    for thing, amount in state["calls"].get(body["compensates"], {}).items():
                        state["held"][thing] += amount
                    # An action that comes late finds this, and does nothing.
                    state["calls"][body["compensates"]] = {}
            case ["POST", "internal", "account", "ship"]:
                receipt = {"queue": "receipts", "key": body["key"], "id": body["saga"], "data": body["input"]}
                with self.turn("account", body["key"], [receipt]) as account:
                    account["shipped"][body["saga"]] = body["input"]
            case ["POST", "internal", "account", "receipts"]:
                with self.turn("account", body["events"][0]["key"]) as account:
                    account["receipts"] |= {event["id"]: event["data"] for event in body["events"]}
            case _:
                raise LookupError("try POST /carts/alice/apple, or GET /stock")
        return {}

    def check_out(self, user: str) -> Json:
        key = self.headers["Idempotency-Key"].strip('"')
        order = f"{user[:40]}-{hashlib.sha256(json.dumps([user, key]).encode()).hexdigest()[:16]}"
        saved = load("cart", user)
        cart = saved["state"]
        if order not in cart["orders"]:
            if not cart["items"]:
                raise Refusal("the cart is empty")
            cart["orders"][order], cart["items"] = cart["items"], {}
            # The order must be stored before its saga starts, so this save does not wait for the turn's end.
            save = {**saved, "fence": int(self.headers["Ringway-Fence"])}
            ringway("PUT", f"actors/cart/{quote(user, safe='')}", save)
        ringway("PUT", f"sagas/{quote(order, safe='')}", order_plan(user, cart["orders"][order]))
        return {"order": order}

    def take(self, actor: str, key: str, amounts: Json) -> Json:
        with self.turn(actor, key) as state:
            if self.headers["Idempotency-Key"] not in state["calls"]:
                for thing, amount in amounts.items():
                    if state["held"][thing] < amount:
                        raise Refusal(f"there is not enough {thing}")
                    state["held"][thing] -= amount
                state["calls"][self.headers["Idempotency-Key"]] = amounts
        return {"took": amounts}

    def answer(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, reply = 200, self.route(json.loads(body) if self.path.startswith("/internal/") else {})
        except Refusal as refusal:
            status, reply = 422, {"error": str(refusal)}
        except LookupError as error:
            status, reply = 404, {"error": str(error)}
        except OSError as error:
            # A 500 would be replayed for its `Idempotency-Key`. After this, a retry finishes the work.
            status, reply = 429, {"error": f"try again: {error}"}
        text = json.dumps(reply).encode() + b"\n"
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_POST = answer


def declare_queue() -> None:
    """In the background, since the store may be founded only once the apps are up."""
    while True:
        try:
            ringway("PUT", "queues/receipts", {"path": "/internal/account/receipts", "actor": "account"})
            return
        except OSError:
            time.sleep(0.2)


threading.Thread(target=declare_queue, daemon=True).start()
ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer((os.environ.get("HOST", "127.0.0.1"), int(os.environ["PORT"])), Shop).serve_forever()
