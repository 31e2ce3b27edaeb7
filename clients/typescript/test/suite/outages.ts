import assert from "node:assert/strict";
import { describe, it, type TestContext } from "node:test";

import { Client, ConnectionFailedError } from "sandkeeper";

describe("a unary call whose attempts each last longer than retryForMs", () => {
  /** After one answer, three attempts fail with `cause`, each 100 s on. No socket is opened. */
  async function call(context: TestContext, cause: Error): Promise<unknown> {
    let [now, attempts] = [0, 0];
    context.mock.method(performance, "now", () => now);
    const fetch = async () => {
      if ([0, 4].includes(attempts++)) return new Response(new Uint8Array(), { headers: PROTOBUF });
      now += 100_000;
      throw new TypeError("fetch failed", { cause });
    };
    const client = new Client({ httpUrl: "http://server.invalid", fetch });
    await client.listVolumes();
    return client.listVolumes();
  }
  const PROTOBUF = { "content-type": "application/proto" };

  it("goes on if they had reached the server", async (context) => {
    assert.deepEqual(await call(context, new Error("other side closed")), []);
  });

  it("gives up if they never connected", async (context) => {
    const timedOut = Object.assign(new Error("connect ETIMEDOUT"), { syscall: "connect" });
    await assert.rejects(call(context, timedOut), ConnectionFailedError);
  });
});
