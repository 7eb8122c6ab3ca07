// Drives a cluster through the client that openapi-generator makes.

import * as ringway from "./index";

declare const process: { env: Record<string, string> };

function expect(found: unknown, wanted: unknown): void {
  if (JSON.stringify(found) !== JSON.stringify(wanted)) throw new Error(`${JSON.stringify(found)} is not ${JSON.stringify(wanted)}`);
}

async function tour(name: string): Promise<void> {
  const settings = new ringway.Configuration({ basePath: process.env.API, accessToken: process.env.TOKEN });
  const [queues, roles] = [new ringway.QueuesApi(settings), new ringway.RolesApi(settings)];

  expect((await new ringway.ClusterApi(settings).getOwners({ key: "alice", n: 3 })).owners[0], "n3");

  await queues.putQueue({ queue: name, queueSettings: { path: "/internal/nowhere" } });
  expect((await queues.pauseQueue({ queue: name })).state, ringway.QueueState.Paused);
  expect((await queues.publishEvent({ queue: name, newEvent: { key: "alice", data: [1, 2] } })).seq, 1);
  expect((await queues.peekEvents({ queue: name })).events[0].data, [1, 2]);
  expect((await queues.resumeQueue({ queue: name })).changed, true);

  const to = (await roles.getRole({ role: "primary" })).leader === "n1" ? "n2" : "n1";
  expect((await roles.transferRole({ role: "primary", transfer: { to } })).leader, to);

  const steps = [{ name: "reserve", action: { path: "/internal/warehouse/take", key: "main" }, input: { apple: 1 } }];
  const saga = await new ringway.SagasApi(settings).startSaga({ id: name, sagaPlan: { steps }, wait: "30s" });
  expect([saga?.state, saga?.steps[0].output], [ringway.SagaState.Completed, { took: { apple: 1 } }]);

  const refusal = await queues.getQueue({ queue: "missing" }).catch((error: ringway.ResponseError) => error.response.json());
  expect(ringway.ProblemFromJSON(refusal).code, ringway.ProblemCode.NotFound);
}

tour(process.env.RUN);
