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
    # The address of the node that it was sent to.
    entry: str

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
class Episode:
    """The time during which some faults all lasted."""

    kinds: list[str]
    # The addresses of the nodes from which nothing is expected.
    sick: list[str]
    began: float
    ended: float
    # Whether `status` on a sound node named every sick one, at the end.
    is_reported: bool = True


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
    # When only a minority of the nodes was sick, and when only a caller was greedy.
    sicknesses: list[Episode] = field(default_factory=list)
    floods: list[Episode] = field(default_factory=list)
    # What the floods themselves were told, by kind and status.
    flood_statuses: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    # Whenever all is well: each node's ring and owners. Then, and during each fault: its resident MiB.
    rings: list[list[str]] = field(default_factory=list)
    memory: list[float] = field(default_factory=list)
    accidents: list[str] = field(default_factory=list)
    calm_since: float = float("inf")
    # What the store held at the end, by API path.
    final: dict[str, Any] = field(default_factory=dict)
