"""A chat service that keeps its rooms in memory. It saves a room only on a timer and on its release.

Post a message with `POST /rooms/NAME/messages`. Follow a room over the WebSocket
`/rooms/NAME/socket?after=NUMBER`, which first sends the messages after that number. Run the service with one
worker, because each worker has its own memory.
"""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Annotated, Any
from urllib.parse import quote

import httpx
import uvicorn
from fastapi import Body, FastAPI, Header, HTTPException, WebSocket, WebSocketDisconnect

Message = dict[str, Any]

SAVE_INTERVAL = float(os.environ.get("SAVE_INTERVAL", 2))
# With these two limits, a room always fits in an actor's state of 1 MiB.
KEPT_MESSAGES = 500
MAX_TEXT_LENGTH = 280
# Ringway repeats a release whose reply it did not get, so a released room is kept for this many seconds.
RELEASED_ROOM_TIME = 15


@dataclass
class Room:
    epoch: str
    fence: int
    messages: list[Message]
    has_unsaved_messages: bool = False
    released_at: float | None = None
    changed: asyncio.Condition = field(default_factory=asyncio.Condition)

    def messages_after(self, number: int) -> list[Message]:
        return [message for message in self.messages if message["number"] > number]

    def is_current(self, epoch: str) -> bool:
        return self.epoch == epoch and self.released_at is None


rooms: dict[str, Room] = {}
token = os.environ.get("RINGWAY_API_TOKEN")
states = httpx.AsyncClient(
    base_url=f"{os.environ['RINGWAY_API_URL']}/v1/actors/rooms/",
    headers={"Authorization": f"Bearer {token}"} if token else {},
    timeout=15,
    trust_env=False,
)


async def read_state(name: str) -> dict[str, Any]:
    saved: dict[str, Any] = (await states.get(quote(name, safe=""))).raise_for_status().json()
    return saved


async def open_room(name: str, epoch: str, fence: int) -> Room:
    """Returns the room from memory, unless another instance may have served it since."""
    if not (name in rooms and rooms[name].is_current(epoch)):
        saved = await read_state(name)
        # Another request may have loaded the room meanwhile.
        room = rooms.get(name)
        if room and room.fence > fence:
            raise HTTPException(503, "This request is late, and the room has a newer owner.")
        if not (room and room.is_current(epoch)):
            rooms[name] = Room(epoch, fence, saved["state"] or [])
    return rooms[name]


async def save(name: str, room: Room) -> None:
    try:
        version = (await read_state(name))["version"]
        if room.released_at is None and rooms.get(name) is room:
            room.has_unsaved_messages = False
            body = {"state": room.messages, "version": version, "fence": room.fence}
            reply = await states.put(quote(name, safe=""), json=body)
            if reply.status_code != 409:
                reply.raise_for_status()
    except httpx.HTTPError as error:
        room.has_unsaved_messages = True
        logging.warning("The room %r was not saved, and will be tried again: %s", name, error)


async def keep_saving() -> None:
    """Limits what a crash can lose to the messages of one interval."""
    while True:
        await asyncio.sleep(SAVE_INTERVAL)
        for name, room in list(rooms.items()):
            if room.released_at and time.monotonic() > room.released_at + RELEASED_ROOM_TIME:
                del rooms[name]
        for name, room in list(rooms.items()):
            if room.released_at is None and room.has_unsaved_messages:
                await save(name, room)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    saving = asyncio.create_task(keep_saving())
    yield
    saving.cancel()


app = FastAPI(lifespan=lifespan)
Epoch = Annotated[str, Header(alias="Ringway-Epoch")]
Fence = Annotated[int, Header(alias="Ringway-Fence")]


@app.post("/rooms/{name}/messages")
async def post_message(
    name: str, text: Annotated[str, Body(embed=True, max_length=MAX_TEXT_LENGTH)], epoch: Epoch, fence: Fence
) -> Message:
    room = await open_room(name, epoch, fence)
    number = room.messages[-1]["number"] + 1 if room.messages else 1
    # A lone surrogate is valid JSON, but cannot be encoded as UTF-8.
    message = {"number": number, "text": text.encode(errors="replace").decode()}
    room.messages = [*room.messages, message][-KEPT_MESSAGES:]
    room.has_unsaved_messages = True
    async with room.changed:
        room.changed.notify_all()
    return message


@app.get("/rooms/{name}/messages")
async def list_messages(name: str, epoch: Epoch, fence: Fence, after: int = 0) -> list[Message]:
    return (await open_room(name, epoch, fence)).messages_after(after)


@app.websocket("/rooms/{name}/socket")
async def follow(socket: WebSocket, name: str, epoch: Epoch, fence: Fence, after: int = 0) -> None:
    """Ringway closes the socket with the code 1012 when the room moves. The client should then reconnect."""
    room = await open_room(name, epoch, fence)
    await socket.accept()
    sending = asyncio.create_task(send_messages(socket, room, after))
    try:
        while (await socket.receive())["type"] != "websocket.disconnect":
            pass
    finally:
        sending.cancel()


async def send_messages(socket: WebSocket, room: Room, after: int) -> None:
    with suppress(WebSocketDisconnect):
        while True:
            async with room.changed:
                while not (news := room.messages_after(after)):
                    await room.changed.wait()
            for message in news:
                await socket.send_json(message)
            after = news[-1]["number"]


@app.post("/internal/release")
async def release(keys: Annotated[list[dict[str, Any]], Body(embed=True)]) -> dict[str, Any]:
    """Hands the rooms to Ringway, which saves them before their next owner starts."""
    released = {}
    for entry in keys:
        room = rooms.get(entry["key"])
        if room and room.epoch == entry["epoch"]:
            room.released_at = time.monotonic()
            released[entry["key"]] = room.messages
    return {"states": released}


if __name__ == "__main__":
    uvicorn.run(
        app, host=os.environ.get("HOST", "127.0.0.1"), port=int(os.environ["PORT"]), log_level="warning"
    )
