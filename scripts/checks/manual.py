"""Runs the manual's commands, and compares what they print.

In a `console` block, each `$` line is run. What follows it must appear in its output, where `…` stands for
anything. One that starts `dev` is left running. A block whose first line names a file is saved as that file.
"""

import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from lab import REPOSITORY, Lab, Process, until

FEATURES = [
    "gateway",
    "resilience",
    "idempotency",
    "queues",
    "actors",
    "memory",
    "sagas",
    "high-availability",
]
PAGES = ["README.md", *(f"docs/{name}.md" for name in ["tutorial", *FEATURES])]


def commands(lab: Lab) -> None:
    """The commands in the manual do what they say, and every link leads somewhere"""
    for page in PAGES:
        with Lab(lab.settings) as own:
            follow(own, (REPOSITORY / page).read_text())
    for path in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            target = path.parent / file if file else path
            assert target.exists(), f"{path.name} links to {file}"
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings
            ], (path.name, file, anchor)


def follow(lab: Lab, page: str) -> None:
    here = Path(tempfile.mkdtemp(dir=lab.directory))
    (here / "examples").symlink_to(REPOSITORY / "examples")
    (here / "bin").mkdir()
    (here / "bin/ringway").symlink_to(lab.settings.ringway)
    variables = {
        "PATH": f"{here}/bin:{os.environ['PATH']}",
        "RINGWAY_API_URL": "http://127.0.0.1:7201",
        "TMPDIR": str(here),
    }
    dev = None
    for kind, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page):
        if name := re.match(r"# (\w+\.\w+)\n", block):
            (here / name[1]).write_text(block)
        if kind == "sh" and block.startswith("cargo run -- dev"):
            kind, block = "console", "$ ringway dev\n"
        for command, expected in (
            re.findall(r"(?ms)^\$ (.*?[^\\])\n(.*?)(?=^\$ |\Z)", block) if kind == "console" else []
        ):
            if command.startswith("ringway dev"):
                if dev:
                    dev.signal(signal.SIGINT)
                    dev.popen.wait()
                dev = start_dev(lab, f"cd {here} && exec {command}", variables)
            else:
                check(command, expected, here, variables)


def start_dev(lab: Lab, command: str, variables: dict[str, str]) -> Process:
    log = lab.file()
    dev = lab.start(["bash", "-c", command], variables=variables, log=log)
    lab.callback(dev.popen.wait)
    lab.callback(dev.signal, signal.SIGINT)
    until("dev is up", lambda: "Ctrl-C" in log.read_text())
    assert ":7101" in log.read_text() and ":7201" in log.read_text(), "the manual's ports are taken"
    return dev


def check(command: str, expected: str, here: Path, variables: dict[str, str]) -> None:
    # A reader takes a moment between commands, in which events are delivered.
    time.sleep(0.5)
    done = subprocess.run(
        ["bash", "-c", command], cwd=here, env=variables, capture_output=True, text=True, timeout=60
    )
    pattern = ".*".join(re.escape(" ".join(part.split())) for part in expected.split("…"))
    assert done.returncode == 0 and re.search(pattern, " ".join(done.stdout.split())), (
        command,
        expected,
        done,
    )
