"""A gRPC server whose messages are plain bytes."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc


def remaining(request: bytes, context: grpc.ServicerContext) -> bytes:
    return str(context.time_remaining()).encode()


def refuse(request: bytes, context: grpc.ServicerContext) -> None:
    context.abort(grpc.StatusCode.NOT_FOUND, "no such cart")


def crash(request: bytes, context: grpc.ServicerContext) -> None:
    os._exit(1)


def chat(requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
    return (request.upper() for request in requests)


methods = {
    method.__name__: grpc.unary_unary_rpc_method_handler(method) for method in [remaining, refuse, crash]
}
methods["chat"] = grpc.stream_stream_rpc_method_handler(chat)
server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("Cart", methods)])
server.add_insecure_port(f"127.0.0.1:{os.environ['PORT']}")
server.start()
server.wait_for_termination()
