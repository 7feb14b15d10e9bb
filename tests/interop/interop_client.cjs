// Drives the workflows of interop_support.py with the stock TypeScript client.
const assert = require("node:assert/strict");
const { setTimeout: sleep } = require("node:timers/promises");
const { DBOSClient } = require("@dbos-inc/dbos-sdk");

const portable = { serializationType: "portable" };

async function main(client) {
  const enqueue = (workflowName, args, options, named) =>
    client.enqueuePortable({ workflowName, queueName: "default", ...options }, args, named);
  const parked = async (id) => {
    while ((await client.getWorkflow(id)).status !== "SUSPENDED") await sleep(10);
  };
  const result = async (id) => {
    while (!(await client.getWorkflow(id)).completedAt) await sleep(10);
    return client.retrieveWorkflow(id).getResult();
  };

  await enqueue("interop.add", [2], { workflowID: "sum" }, { b: 3 });
  assert.equal(await result("sum"), 5);
  await enqueue("interop.fail", [], { workflowID: "fail" });
  await assert.rejects(result("fail"), { name: "ValueError", message: "no such account" });
  await assert.rejects(
    client.enqueue({ workflowName: "interop.add", queueName: "default" }, 1),
    /enqueuePortable/,
  );

  await enqueue("interop.add", [1], { workflowID: "late", delaySeconds: 3600 });
  await client.setWorkflowPriority("late", 7);
  assert.equal((await client.getWorkflow("late")).priority, 7);
  await client.setWorkflowDelay("late", { delaySeconds: 0.01 });
  assert.equal(await result("late"), 1);

  const once = { queueName: "interop-side", deduplicationID: "key" };
  await enqueue("interop.listen", [2], { workflowID: "listen", ...once });
  await assert.rejects(enqueue("interop.listen", [2], once), /deduplicated/);
  await parked("listen");
  await assert.rejects(client.send("listen", "a", "in"), /portable/);
  await client.send("listen", "a", "in", "k", portable);
  await client.send("listen", "again", "in", "k", portable);
  await client.cancelWorkflow("listen");
  await assert.rejects(result("listen"), /cancelled/);
  await client.resumeWorkflow("listen");
  await parked("listen");
  await client.send("listen", { b: 1 }, "in", undefined, portable);
  assert.deepEqual(await result("listen"), ["a", { b: 1 }]);
  assert.equal((await client.getWorkflow("listen")).queueName, "interop-side");

  const price = { __dbos__: "decimal", value: "1.50" };
  await enqueue("interop.publish", [], { workflowID: "publish", queueName: "interop-side" });
  assert.deepEqual(await result("publish"), price);
  assert.equal(await client.getEvent("publish", "stage", 1), "priced");
  const values = [];
  for await (const value of client.readStream("publish", "log")) values.push(value);
  assert.deepEqual(values, [price, "done"]);
  const [first] = await client.listWorkflowSteps("publish");
  assert.deepEqual([first.functionID, first.name, first.output], [1, "price", price]);
  await client.forkWorkflow("publish", 5, { newWorkflowID: "fork" });
  assert.deepEqual(await result("fork"), price);
  assert.equal((await client.getWorkflow("fork")).queueName, "interop-side");
  for (const step of [0, 2]) {
    await client.forkWorkflow("listen", step, { newWorkflowID: "listen-again" });
    assert.deepEqual(await result("listen-again"), ["a", { b: 1 }]);
    await client.deleteWorkflow("listen-again");
  }
  if (client.rewindWorkflow) {
    await client.rewindWorkflow("fork", { startStep: 3 });
    assert.deepEqual(await result("fork"), price);
    assert.equal(await client.getEvent("fork", "stage", 1), "priced");
    await client.rewindWorkflow("listen");
    assert.deepEqual(await result("listen"), ["a", { b: 1 }]);
    assert.equal((await client.getWorkflow("listen")).queueName, "interop-side");
  }

  await enqueue("interop.parent", [], { workflowID: "root" });
  await parked("root");
  await parked("child");
  if (client.rewindWorkflow) await assert.rejects(client.rewindWorkflow("root"), /Cancel it first/);
  await client.cancelWorkflow("root", { cancelChildren: true });
  await result("child-undo");
  await client.deleteWorkflow("root", true);

  const left = await client.listWorkflows({});
  const ids = ["sum", "fail", "late", "listen", "publish", "fork"];
  assert.deepEqual(left.map((workflow) => workflow.workflowID), ids);
}

DBOSClient.create({ systemDatabaseUrl: process.env.DATABASE_URL }).then((client) =>
  main(client).finally(() => client.destroy()),
);
