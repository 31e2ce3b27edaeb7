// Run by tests/integration/sdks/test_released_programs.py, which restarts the server when asked on stdout.
import assert from "node:assert/strict";
import { once } from "node:events";

import { Client, Code, CommandOutcome, ConnectError, errorDetails, SandboxState } from "sandkeeper";

const client = new Client();
const sandboxId = "typescript";
const seen: string[] = [];
let sawSession: () => void;
const sessionSeen = new Promise<void>((resolve) => (sawSession = resolve));
const watching = (async () => {
  for await (const event of client.watchEvents({ sandboxId, fromBeginning: true })) {
    seen.push(event.eventType);
    if (event.eventType === "session.created") sawSession!();
    if (event.eventType === "sandbox.destroyed") break;
  }
})();

const { sandbox } = await client.sandboxes.createSandbox({ sandboxId, spec: { mainCommand: ["sh", "-c", "echo up; exec sleep 999"] } });
assert.equal(sandbox?.state, SandboxState.RUNNING);
await client.sessions.createSession({ sandboxId, sessionId: "work", env: { WHO: "world" } });
await sessionSeen;
console.log("restart");
await once(process.stdin, "data");
process.stdin.destroy();

let output = "";
const command = { script: "echo hello $WHO; (exit 3)" };
for await (const { message } of client.sessions.streamExec({ sandboxId, sessionId: "work", command })) {
  if (message.case === "output") output += Buffer.from(message.value.data);
  if (message.case === "result") output += `${CommandOutcome[message.value.outcome]} ${message.value.exitCode}`;
}
assert.equal(output, "hello world\nEXITED 3");

const { entries } = await client.sandboxes.getLogs({ sandboxId });
assert.ok(entries.some((entry) => entry.line === "up"));

await assert.rejects(
  client.sessions.exec({ sandboxId, command: { script: "sleep 999" } }, { timeoutMs: 3000 }),
  (error) => ConnectError.from(error).code === Code.DeadlineExceeded && errorDetails(error).metadata.phase === "exec",
);

await client.sandboxes.destroySandbox({ sandboxId });
await assert.rejects(client.sandboxes.getSandbox({ sandboxId }), (error) => errorDetails(error).reason === "SANDBOX_NOT_FOUND");
await watching;
assert.deepEqual(seen, ["sandbox.created", "sandbox.started", "session.created", "sandbox.destroyed"]);

await assert.rejects(client.watchEvents({ cursor: "nonsense" }).next(), (error) => errorDetails(error).reason === "INVALID_ARGUMENT");
client.close();
