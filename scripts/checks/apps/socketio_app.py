"""A Socket.IO server, which keeps each session in its own memory."""

import os

import socketio
from aiohttp import web

server, app = socketio.AsyncServer(), web.Application()
server.attach(app)
server.on("where", lambda session: os.environ["RINGWAY_NAME"])
web.run_app(app, host="127.0.0.1", port=int(os.environ["PORT"]), print=None)
