"""The rooms example, through every planned change of a cluster."""

import json
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from benchmarks.contenders import Node, await_ring
from lab import REPOSITORY, Lab, call, free_port, run, until

EXAMPLE = REPOSITORY / "examples/rooms"
ROOMS = [f"room-{number}" for number in range(12)]


class Instance:
    """A node and its app."""

    def __init__(self, lab: Lab, name: str, others: list["Instance"]) -> None:
        self.lab, self.app_port = lab, free_port()
        config = "shutdown.grace = '1s'\n" + (EXAMPLE / "ringway.toml").read_text()
        self.node: Node = Node(
            lab, name, self.app_port, [other.node for other in others], config, None, expect=3
        )
        self.start_app()

    def start_app(self) -> None:
        # The timer hardly ever fires, so only a release can save a message in time.
        variables = {
            "PORT": str(self.app_port),
            "RINGWAY_API_URL": f"http://127.0.0.1:{self.node.api}",
            "SAVE_INTERVAL": "7",
        }
        self.app = self.lab.start([sys.executable, EXAMPLE / "app.py"], variables=variables)

    def restart(self, others: list["Instance"]) -> None:
        self.node.process.signal(signal.SIGTERM)
        assert self.node.process.popen.wait(60) == 0
        self.app.kill()
        self.start_app()
        self.node.start([other.node for other in others])


class Chat:
    """A writer and a reader for each room, behind a load balancer that has the instances in `balanced`."""

    def __init__(self, balanced: list[Instance]) -> None:
        self.balanced = balanced
        self.acknowledged: dict[str, list[object]] = {room: [] for room in ROOMS}
        self.received: dict[str, list[object]] = {room: [] for room in ROOMS}
        self.close_codes: list[int | None] = []
        self.stop_writing, self.stop_reading = threading.Event(), threading.Event()

    def address(self, room: str) -> str:
        return f"127.0.0.1:{random.choice(self.balanced).node.port}/rooms/{room}"

    def write(self, room: str) -> None:
        while not self.stop_writing.wait(0.03):
            url, headers = f"http://{self.address(room)}/messages", {"Content-Type": "application/json"}
            status, message = call("POST", url, {"text": f"at {time.time()}"}, headers)
            assert status == 200, message
            self.acknowledged[room].append(message)

    def read(self, room: str) -> None:
        received = self.received[room]
        while not self.stop_reading.is_set():
            try:
                with connect(f"ws://{self.address(room)}/socket?after={len(received)}", proxy=None) as socket:
                    while not self.stop_reading.is_set():
                        with suppress(TimeoutError):
                            received.append(json.loads(socket.recv(0.2)))
            except ConnectionClosed as closed:
                self.close_codes.append(closed.rcvd.code if closed.rcvd else None)

    def count(self) -> int:
        return sum(map(len, self.acknowledged.values()))


def planned_changes(lab: Lab) -> None:
    """The rooms example loses no message through a join, drains and a rolling restart"""
    instances: list[Instance] = []
    for number in range(3):
        instances.append(Instance(lab, f"n{number}", instances))
    await_whole(instances)
    chat = Chat(list(instances))
    with ThreadPoolExecutor(2 * len(ROOMS)) as pool:
        clients = [pool.submit(work, room) for work in [chat.write, chat.read] for room in ROOMS]

        def go_on() -> None:
            await_whole(instances)
            goal = chat.count() + 100
            until("the chat goes on", lambda: chat.count() >= goal or any(it.done() for it in clients))

        try:
            go_on()
            instances.append(Instance(lab, "n3", instances))
            go_on()
            for drained in instances[1:3]:
                api = {"RINGWAY_API_URL": f"http://127.0.0.1:{instances[0].node.api}"}
                run(lab.settings.ringway, "drain", drained.node.name, variables=api)
                # Once the drain has returned, the app's memory no longer matters.
                drained.app.kill()
                drained.start_app()
                run(lab.settings.ringway, "undrain", drained.node.name, variables=api)
                go_on()
            for restarted in instances:
                chat.balanced = [other for other in instances if other is not restarted]
                restarted.restart(chat.balanced)
                go_on()
            chat.stop_writing.set()
            for writer in clients[: len(ROOMS)]:
                writer.result()
            with suppress(TimeoutError):
                until("the readers have caught up", lambda: chat.received == chat.acknowledged, 20)
        finally:
            chat.stop_writing.set()
            chat.stop_reading.set()
    for client in clients:
        client.result()
    for room in ROOMS:
        assert chat.received[room] == chat.acknowledged[room], f"the reader of {room} has other messages"
    assert set(chat.close_codes) == {1012}, chat.close_codes
    print(f"  {chat.count()} messages, and {len(chat.close_codes)} sockets that reconnected")


def await_whole(instances: list[Instance]) -> None:
    nodes = [instance.node for instance in instances]
    await_ring(nodes, len(nodes))

    def is_whole(node: Node) -> bool:
        candidates = node.ask("/v1/roles/primary").get("candidates", [])
        return len(candidates) == len(nodes) and node.ask("/v1/cluster")["store"]["problem"] is None

    until("the store is whole", lambda: all(map(is_whole, nodes)), pause=0.1)
