"""Relays the peer ports of one cluster, so that a node can be cut off without root.

It learns who opened a link from the greeting, so the nodes must have no secret.
"""

import asyncio
import contextlib
import socket
import threading
from functools import partial


class Relays:
    def __init__(self) -> None:
        # The name and the real peer port of the node that is cut off.
        self.cut_off: tuple[bytes, int] | None = None
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def add(self, advertised: int, real: int) -> None:
        asyncio.run_coroutine_threadsafe(self._listen(advertised, real), self._loop).result()

    async def _listen(self, advertised: int, real: int) -> None:
        packets = socket.socket(type=socket.SOCK_DGRAM)
        packets.bind(("127.0.0.1", advertised))
        self._loop.add_reader(packets, self._pass_packet, packets, real)
        await asyncio.start_server(partial(self._pass_link, real), "127.0.0.1", advertised)

    def _pass_packet(self, packets: socket.socket, real: int) -> None:
        packet, (_, sender) = packets.recvfrom(2048)
        cut_off = self.cut_off
        if not cut_off or cut_off[1] not in (sender, real):
            packets.sendto(packet, ("127.0.0.1", real))

    async def _pass_link(self, real: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        opening = bytearray()

        async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter, seen: bytearray) -> None:
            with contextlib.closing(sink), contextlib.suppress(OSError):
                while data := await source.read(65536):
                    seen += data[: 24 - len(seen)]
                    # As TCP would, it delivers late what it could not deliver at once.
                    while (cut_off := self.cut_off) and (cut_off[1] == real or cut_off[0] in opening):
                        await asyncio.sleep(0.05)
                    sink.write(data)

        with contextlib.closing(writer), contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", real)
            await asyncio.gather(copy(reader, far_writer, opening), copy(far_reader, writer, bytearray()))
