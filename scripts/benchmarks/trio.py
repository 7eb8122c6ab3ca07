"""Three nodes that hold a store."""

import json

from lab import Lab, until

from .contenders import Node, fetch, static_app
from .relay import Relays

ROLE = "/v1/roles/primary"


LEADER_ROUTE = "routes.all = { path = '/', mode = 'leader' }\n"


class Trio:
    def __init__(
        self,
        lab: Lab,
        config: str = "",
        relays: Relays | None = None,
        app: int | None = None,
        routes: str = LEADER_ROUTE,
    ) -> None:
        self.app, self.config = app or static_app(lab).port, routes + config
        self.nodes: list[Node] = []
        for number in range(3):
            self.nodes.append(Node(lab, f"n{number}", self.app, self.nodes, self.config, None, 3, relays))
        self.await_whole()

    def await_whole(self) -> None:
        def is_whole(node: Node) -> bool:
            role, store = node.ask(ROLE), node.ask("/v1/cluster")["store"]
            return bool(role.get("leader")) and len(role["candidates"]) == 3 and store["problem"] is None

        until("all three stand", lambda: all(map(is_whole, self.nodes)), pause=0.1)

    def peak_memory(self) -> float:
        return max(node.process.memory() for node in self.nodes)

    def cpu_seconds(self) -> float:
        return sum(node.process.cpu_seconds() for node in self.nodes)

    def named(self, name: str) -> Node:
        return next(node for node in self.nodes if node.name == name)

    def store_leader(self) -> Node:
        return self.named(self.nodes[0].ask("/v1/cluster")["store"]["leader"])

    def role_leader(self) -> Node:
        return self.named(self.nodes[0].ask(ROLE)["leader"])

    def besides(self, node: Node) -> list[Node]:
        return [other for other in self.nodes if other is not node]

    def transfer(self, to: Node) -> None:
        role = json.loads(fetch(to.api, f"{ROLE}/transfer", json.dumps({"to": to.name})))
        if role.get("leader") != to.name:
            raise RuntimeError(f"the transfer failed: {role}")


def claims(node: Node) -> bool:
    return fetch(node.port, "/_ringway/leader/primary") == b"leader\n"
