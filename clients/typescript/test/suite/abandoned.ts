import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { type AddressInfo, connect, createServer, type Socket } from "node:net";
import { describe, it, type TestContext } from "node:test";

import { Client, DeadlineExceededError } from "sandkeeper";

import { client, eventually, options } from "./connection.js";

/** A client whose requests arrive, but whose answers can be held back. */
async function behindRelay(context: TestContext) {
  const address = (options.httpUrl ?? options.address!).replace("http://", "");
  const [host, port] = address.split(":");
  const pairs: [near: Socket, far: Socket][] = [];
  let holding = false;
  const relay = createServer((near) => {
    const far = host === "unix" ? connect(port) : connect(Number(port), host);
    near.on("error", () => far.destroy()).pipe(far);
    far.on("error", () => near.destroy()).pipe(near);
    if (holding) near.cork();
    pairs.push([near, far]);
  }).listen(0, "127.0.0.1");
  await once(relay, "listening");
  context.after(() => {
    relay.close();
    for (const socket of pairs.flat()) socket.destroy();
  });
  const url = `http://127.0.0.1:${(relay.address() as AddressInfo).port}`;
  return {
    client: new Client({ ...options, [options.httpUrl ? "httpUrl" : "address"]: url }),
    hold() {
      holding = true;
      for (const [near] of pairs) near.cork();
    },
    release() {
      holding = false;
      for (const [near] of pairs) near.uncork();
    },
  };
}

describe("a call that is given up while its answer is on the way", () => {
  /** Aborts `call` once `isDone`, and closes its client before any answer has come. */
  async function abandon(
    context: TestContext,
    prepare: (client: Client) => Promise<(signal: AbortSignal) => Promise<unknown>>,
    isDone: () => Promise<unknown>,
  ) {
    const relay = await behindRelay(context);
    await relay.client.serverInfo();
    const call = await prepare(relay.client);
    const caller = new AbortController();
    relay.hold();
    const calling = call(caller.signal);
    await eventually(isDone);
    caller.abort();
    await assert.rejects(calling, { name: "AbortError" });
    const closing = relay.client[Symbol.asyncDispose]();
    relay.release();
    await closing;
  }

  /** Using a sandbox keeps it from the server's own clean-up, as an answer that was sent does. */
  async function areInUse(labels: Record<string, string>, count: number) {
    const found = await client.listSandboxes({ labels, states: ["running"] });
    for (const box of found) await box.exec("true");
    return found.length === count;
  }

  it("leaves no sandbox", async (context) => {
    const labels = { run: randomUUID() };
    const create = async (client: Client) => (signal: AbortSignal) => client.createSandbox({ labels, signal });
    await abandon(context, create, () => areInUse(labels, 1));
    assert.deepEqual(await client.listSandboxes({ labels }), []);
  });

  it("leaves no copies", async (context) => {
    const labels = { run: randomUUID() };
    await using box = await client.sandbox();
    const fork = async (client: Client) => {
      const source = await client.getSandbox(box.id);
      return (signal: AbortSignal) => source.fork(2, { labels, signal });
    };
    await abandon(context, fork, () => areInUse(labels, 2));
    assert.deepEqual(await client.listSandboxes({ labels }), []);
  });

  it("leaves no command running", async (context) => {
    await using box = await client.sandbox();
    const spawn = async (client: Client) => {
      const same = await client.getSandbox(box.id);
      return (signal: AbortSignal) => same.spawn(["sleep", "999"], { signal });
    };
    await abandon(context, spawn, async () => (await box.listCommands()).length);
    assert.equal((await box.listCommands())[0].info.result?.outcome, "cancelled");
  });

  it("ends without waiting for its clean-up to be answered", async (context) => {
    const relay = await behindRelay(context);
    await relay.client.serverInfo();
    relay.hold();
    const stillCleaning = AbortSignal.timeout(20_000);
    await assert.rejects(relay.client.sandbox({ deadlineMs: 100 }), DeadlineExceededError);
    assert.equal(stillCleaning.aborted, false);
    relay.release();
    await relay.client[Symbol.asyncDispose]();
  });
});
