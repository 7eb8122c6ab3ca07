"""What callers and apps saw. Every time is from one monotonic clock."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Call:
    """A caller's request. Status 0 means that no whole reply came."""

    subject: str
    began: float
    ended: float
    status: int
    answer: Any

    @property
    def was_not_sent(self) -> bool:
        return isinstance(self.answer, dict) and self.answer.get("outcome") == "not_sent"


@dataclass
class Visit:
    """A request, or one event of a batch, as an app got it."""

    subject: str
    node: str
    began: float
    fence: int
    body: Any
    ended: float = float("inf")
    status: int = 0


@dataclass
class History:
    # Both by the kind of work.
    calls: defaultdict[str, list[Call]] = field(default_factory=lambda: defaultdict(list))
    visits: defaultdict[str, list[Visit]] = field(default_factory=lambda: defaultdict(list))
    # By queue and node, where no node means all: from when `pause` answered 200 until `resume` was sent.
    pauses: defaultdict[tuple[str, str], list[tuple[float, float]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    # How often apps have named each bad event.
    refusals: Counter[str] = field(default_factory=Counter)
    # A node, and when it was woken from a freeze.
    thaws: list[tuple[str, float]] = field(default_factory=list)
    faults: Counter[str] = field(default_factory=Counter)
    # Whenever all is well: each node's ring and owners, and its resident MiB.
    rings: list[list[str]] = field(default_factory=list)
    memory: list[float] = field(default_factory=list)
    accidents: list[str] = field(default_factory=list)
    calm_since: float = float("inf")
    # What the store held at the end, by API path.
    final: dict[str, Any] = field(default_factory=dict)
