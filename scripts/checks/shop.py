"""The shop example as a live cluster, with an API token."""

import re
from typing import Any

from lab import REPOSITORY, Lab, call, until

TOKEN = "a-token-for-checks"
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}


class Shop:
    def __init__(self, lab: Lab) -> None:
        example, log = REPOSITORY / "examples/shop", lab.file()
        command = [lab.settings.ringway, "dev", "--any-ports", "--config", example / "ringway.toml"]
        variables = {"RINGWAY_API_TOKEN": TOKEN, "TMPDIR": str(lab.directory)}
        self.process = lab.start(
            [*command, "--", "python3", example / "app.py"], variables=variables, log=log
        )
        until("the shop is up", lambda: "Ctrl-C" in log.read_text())
        self.gateway, self.api = re.findall(r"(?m)^n1 +(http\S+) +(http\S+)", log.read_text())[0]
        until(
            "it has its queue",
            lambda: call("GET", f"{self.api}/v1/queues/receipts", None, AUTHORIZED)[0] == 200,
        )

    def ask(self, method: str, target: str, body: object = None) -> Any:  # noqa: ANN401
        status, answer = call(method, f"{self.api}{target}", body, AUTHORIZED)
        assert 200 <= status < 300, (method, target, status, answer)
        return answer

    def buy(self, user: str, count: int, key: str) -> None:
        for _ in range(count):
            assert call("POST", f"{self.gateway}/carts/{user}/pear")[0] == 200
        headers = {"Authorization": user, "Idempotency-Key": key}
        assert call("POST", f"{self.gateway}/carts/{user}/checkout", None, headers)[0] == 200
