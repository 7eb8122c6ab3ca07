"""A shared file that takes lines only from the writer with the highest fence.

`fence` shuts every earlier writer out, and `write` appends until it is shut out itself. The check and the
write happen under one lock, as they would in one transaction of a database.
"""

import fcntl
import os
import sys
import time
from pathlib import Path

LEDGER = Path(os.environ["LEDGER"])
FENCE = int(os.environ["RINGWAY_FENCE"])


def append(text: str) -> None:
    with LEDGER.open("a+b") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        ledger.seek(max(0, ledger.seek(0, os.SEEK_END) - 1024))
        last_lines = ledger.read().splitlines()
        if last_lines and int(last_lines[-1].split()[0]) > FENCE:
            sys.exit("a newer leader has taken the ledger")
        ledger.write(f"{FENCE} {os.environ['RINGWAY_NAME']} {text}\n".encode())
        ledger.flush()
        os.fsync(ledger.fileno())


if sys.argv[1] == "fence":
    append("takes over")
else:
    while True:
        append("writes")
        time.sleep(0.1)
