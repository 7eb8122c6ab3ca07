"""Drives a cluster through the client that openapi-python-client makes."""

import os

from ringway_client import AuthenticatedClient, models
from ringway_client.api.cluster import get_owners
from ringway_client.api.queues import get_queue, pause_queue, publish_event, put_queue, resume_queue
from ringway_client.api.roles import get_role, transfer_role
from ringway_client.api.sagas import start_saga

client, name = AuthenticatedClient(os.environ["API"], os.environ["TOKEN"]), os.environ["RUN"]

assert get_owners.sync(client=client, key="alice", n=3).owners[0] == "n3"

put_queue.sync(name, client=client, body=models.QueueSettings(path="/internal/nowhere"))
assert pause_queue.sync(name, client=client).state == models.QueueState.PAUSED
assert publish_event.sync(name, client=client, body=models.NewEvent(key="alice", data=[1, 2])).seq == 1
assert get_queue.sync(name, client=client).head.key == "alice"
assert resume_queue.sync(name, client=client).changed

successor = next(node for node in ["n1", "n2"] if node != get_role.sync("primary", client=client).leader)
assert transfer_role.sync("primary", client=client, body=models.Transfer(to=successor)).leader == successor

take = models.SagaCall(path="/internal/warehouse/take", key="main")
plan = models.SagaPlan(steps=[models.SagaStep(name="reserve", action=take, input_={"apple": 1})])
saga = start_saga.sync(name, client=client, body=plan, wait="30s")
assert (saga.state, saga.steps[0].output) == (models.SagaState.COMPLETED, {"took": {"apple": 1}})

assert get_queue.sync("missing", client=client).code == models.ProblemCode.NOT_FOUND
