// A real DBOS application in TypeScript's SDK. It takes the same arguments as dbos_app.py.
const { DBOS, DBOSClient } = require("@dbos-inc/dbos-sdk");

const [url, schema, djangoUrl] = process.argv.slice(2);
const workflow = (name, fn, more) => DBOS.registerWorkflow(fn, { name, ...more });

workflow("add", async (a, b) => a + b);
workflow("double", async (a) => 2 * a, { className: "Maths" });
workflow("fail", async () => {
  throw new RangeError("no such account");
});
workflow("chat", async () => {
  await DBOS.setEvent("stage", "listening");
  await DBOS.setEvent("plain", { a: [1] }, { serializationType: "native" });
  await DBOS.setEvent("secret", new Set([1]), { serializationType: "native" });
  await DBOS.writeStream("log", "first");
  const message = await DBOS.recv("in", 120);
  await DBOS.writeStream("log", message);
  await DBOS.closeStream("log");
  return message;
});

async function askDjango(id, amount) {
  const client = await DBOSClient.create({
    systemDatabaseUrl: djangoUrl,
    systemDatabaseSchemaName: "django",
  });
  const options = { workflowName: "remote.approve", queueName: "default", workflowID: id };
  return (await client.enqueuePortable(options, [amount])).getResult({ pollingIntervalMs: 50 });
}

workflow("charge", async (amount) => {
  await DBOS.setEvent("stage", "charging");
  const card = await DBOS.recv("card", 120);
  return [card, await DBOS.runStep(() => askDjango("approval", amount), { name: "askDjango" })];
});

async function main() {
  DBOS.setConfig({
    name: "billing",
    systemDatabaseUrl: url,
    systemDatabaseSchemaName: schema,
    applicationVersion: "1",
    logLevel: "warn",
    runAdminServer: false,
  });
  await DBOS.launch();
  await DBOS.registerQueue("billing", { minPollingIntervalMs: 50 });
  console.log("ready");
  process.stdin.on("end", () => process.exit()).resume();
}

main();
