import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import * as fs from "node:fs";
import { describe, it } from "node:test";

import {
  basicCredential,
  bearerCredential,
  BuildFailedError,
  Client,
  ConnectionFailedError,
  errorDetails,
  SandboxNotFoundError,
  StartFailedError,
  UnauthenticatedError,
  VolumeInUseError,
} from "sandkeeper";

import { all, client, eventually, options, setting } from "./connection.js";

describe("sandboxes", () => {
  it("destroys a sandbox with its block, on an exception too", async () => {
    const sandboxId = randomUUID();
    await assert.rejects(async () => {
      await using box = await client.sandbox({ sandboxId });
      throw new Error(box.info.state);
    }, /running/);
    await assert.rejects(client.getSandbox(sandboxId), (error) => {
      return error instanceof SandboxNotFoundError && errorDetails(error).reason === "SANDBOX_NOT_FOUND";
    });
  });

  it("leaves no sandbox that failed to start, and destroys none that is somebody else's", async () => {
    const labels = { run: randomUUID() };
    await assert.rejects(client.sandbox({ labels, mainCommand: ["no-such-program"] }), StartFailedError);
    for (const sandboxId of [undefined, randomUUID()]) {
      const refusing = client.sandbox({ sandboxId, labels, workdir: "/proc/absent/directory" });
      await assert.rejects(refusing, { reason: "INVALID_ARGUMENT" });
    }
    assert.deepEqual(await client.listSandboxes({ labels }), []);
    const first = await client.createSandbox({ labels });
    await assert.rejects(client.sandbox({ sandboxId: first.id, workdir: "/other" }), { reason: "SANDBOX_EXISTS" });
    await first.destroy();
    const second = await client.createSandbox({ sandboxId: first.id, labels });
    await first.destroy();
    await assert.rejects(client.destroySandboxes({ labels: {} }), /would match every sandbox/);
    assert.deepEqual(await client.destroySandboxes({ labels }), [second.id]);
  });

  it("reports, updates, stops and wakes", async () => {
    const labels = { run: randomUUID() };
    await using box = await client.sandbox({
      labels,
      ttlMs: 3_600_000,
      idleTimeoutMs: 0,
      mainCommand: "touch up; exec sleep 999",
      healthCheck: { command: ["test", "-e", "up"], intervalMs: 1500 },
      allowedHosts: ["service.invalid", "git.invalid"],
      credentials: [bearerCredential("service.invalid", "token"), basicCredential("git.invalid", "me", "sésame")],
    });
    const { spec, expireTime } = structuredClone(box.info);
    assert.deepEqual([spec.ttlMs, spec.idleTimeoutMs, spec.healthCheck?.intervalMs], [3_600_000, 0, 1500]);
    assert.deepEqual([spec.network.mode, spec.restartPolicy, spec.credentials.length], ["allowlist", "never", 2]);
    assert.ok(expireTime! > new Date());
    assert.doesNotMatch(JSON.stringify(box.info), /\$typeName/);
    const updated = await box.update({ ttlMs: null, secretEnv: { KEY: "secret" }, labels: undefined });
    assert.deepEqual([updated.expireTime, updated.labels], [undefined, labels]);
    assert.equal((await box.checkHealth()).healthy, true);
    assert.ok((await box.usage()).processes > 0);
    assert.equal((await box.stop({ gracePeriodMs: 100 })).state, "stopped");
    assert.equal((await client.listSandboxes({ labels, states: ["stopped"] })).length, 1);
    await using observer = new Client({ ...options, noWake: true });
    const { files } = await observer.getSandbox(box.id);
    await assert.rejects(files.list(), { reason: "SANDBOX_STOPPED" });
    await assert.rejects(files.readText("up"), { reason: "SANDBOX_STOPPED" });
    assert.equal((await box.exec("echo $KEY")).stdout, "secret\n");
    // This handle still names the instance that another handle has since replaced.
    const other = await client.getSandbox(box.id);
    await other.stop({ gracePeriodMs: 100 });
    await other.start();
    assert.equal((await box.exec("true")).ok, true);
  });

  it("snapshots, forks and restores", async () => {
    await using box = await client.sandbox();
    await box.exec("echo one > state; name=kept");
    const snapshot = await box.createSnapshot();
    await box.exec("echo two > state");
    for (await using fork of await box.fork(2))
      assert.equal((await fork.exec("echo $name $(<state)")).stdout, "kept two\n");
    await box.restore(snapshot);
    await using copy = await client.sandbox({ snapshotId: snapshot.snapshotId });
    assert.deepEqual([await box.files.readText("state"), await copy.files.readText("state")], ["one\n", "one\n"]);
    assert.deepEqual(await client.listSnapshots({ sandboxId: box.id }), [snapshot]);
    await client.deleteSnapshot(snapshot.snapshotId);
  });

  it("mounts volumes and host directories", async () => {
    const labels = { run: randomUUID() };
    const { volumeId, sizeBytes } = await client.createVolume({ sizeBytes: "16.5 MiB", labels });
    assert.equal(sizeBytes, 16.5 * 2 ** 20);
    const shared = fs.mkdtempSync("shared-");
    fs.chmodSync(shared, 0o755);
    fs.writeFileSync(`${shared}/note`, "from the host");
    {
      await using box = await client.sandbox({ mounts: [`${volumeId}:/cache`, `./${shared}:/shared:ro`] });
      await box.exec("cp /shared/note /cache && ! touch /shared/new", { check: true });
      await assert.rejects(client.deleteVolume(volumeId), VolumeInUseError);
    }
    assert.equal((await client.listVolumes({ labels })).length, 1);
    {
      await using box = await client.sandbox({ mounts: [{ volumeId, path: "/cache" }] });
      assert.equal(await box.files.readText("/cache/note"), "from the host");
    }
    await client.deleteVolume(volumeId);
  });

  it("runs one command in a throw-away sandbox", async () => {
    const result = await client.runOnce("cat a -; printf '\\xff' >&2", { files: { a: "file " }, stdin: "input" });
    assert.deepEqual([result.stdout, [...result.stderrBytes], result.output.length], ["file input", [255], 11]);
  });

  it("builds from a directory, or from text", async () => {
    const directory = fs.mkdtempSync("build-");
    const from = `FROM ${setting("IMAGE")}\n`;
    fs.writeFileSync(`${directory}/Dockerfile`, `${from}ARG WORD\nCOPY . /app\nRUN printf $WORD\n`);
    fs.writeFileSync(`${directory}/.dockerignore`, "secret\r\n");
    fs.writeFileSync(`${directory}/secret`, "");
    let log = "";
    const buildArgs = { WORD: randomUUID() };
    const { snapshotId } = await client.build(directory, { buildArgs, onOutput: (text) => (log += text) });
    assert.ok(log.endsWith(`RUN printf $WORD\n${buildArgs.WORD}\n`), log);
    await using box = await client.sandbox({ snapshotId });
    assert.deepEqual(
      (await box.files.list("/app")).map((entry) => entry.name),
      [".dockerignore", "Dockerfile"],
    );
    const context = box.files.downloadArchive("/app");
    await assert.rejects(client.build({ dockerfile: `${from}COPY Dockerfile /\nRUN false`, context }), (error) => {
      return error instanceof BuildFailedError && error.metadata.line === "3";
    });
  });

  it("reads and follows logs and events", async () => {
    const sandboxId = randomUUID();
    await using events = await client.streamEvents({ sandboxId, eventTypes: ["sandbox.destroyed"] });
    const box = await client.createSandbox({ sandboxId, mainCommand: "echo one; echo two; exec sleep 999" });
    await eventually(async () => (await box.logs()).some(({ line }) => line === "two"));
    const lines = await all(box.streamLogs({ tail: Infinity, follow: false }));
    const one = lines.find(({ line }) => line === "one")!;
    assert.deepEqual([one.source, one.stream], ["main_command", "stdout"]);
    assert.deepEqual(
      await all(box.streamLogs({ cursor: one.cursor, follow: false })),
      lines.slice(lines.indexOf(one) + 1),
    );
    assert.deepEqual(await all(box.streamLogs({ tail: 0, follow: false })), []);
    await box.destroy();
    const { value: destroyed } = await events.next();
    assert.deepEqual([destroyed?.reason, events.cursor], ["requested", destroyed?.cursor]);
    assert.deepEqual(await all(client.events({ sandboxId, newestFirst: true, limit: 1 })), [destroyed]);
    await assert.rejects(client.streamEvents({ cursor: "nonsense" }), { reason: "INVALID_ARGUMENT" });
  });

  it("manages webhooks", async () => {
    const labels = { run: randomUUID() };
    const { webhookId, secret } = await client.createWebhook(setting("HOOK"), {
      labels,
      eventTypes: ["sandbox.created"],
    });
    await using _ = await client.sandbox({ labels });
    await eventually(async () => (await all(client.webhookDeliveries({ webhookId, state: "delivered" }))).length);
    assert.notEqual(await client.rotateWebhookSecret(webhookId, { overlapMs: 0 }), secret);
    await client.redeliverEvents(webhookId);
    assert.deepEqual(
      (await client.listWebhooks()).map((webhook) => webhook.labels),
      [labels],
    );
    await client.deleteWebhook(webhookId);
  });
});

describe("the client", () => {
  it("names a wrong value, and ignores no option", async () => {
    const mistakes: [object, RegExp][] = [
      [{ memory: "1GiB" }, /unexpected option "memory"/],
      [{ memoryBytes: "lots" }, /memoryBytes must be a number of bytes/],
      [{ env: { KEY: undefined } }, /env.KEY must be a string, not undefined/],
      [{ env: new Map([["A", "b"]]) }, /env must be a plain object/],
      [{ network: "open" }, /one of none, public, allowlist/],
      [{ sudo: "false" }, /sudo must be true or false/],
      [{ ttlMs: NaN }, /ttlMs must not be NaN/],
      [{ port: 1.5 }, /port/],
      [{ mounts: ["cache"] }, /is not SOURCE:PATH/],
      [{ mounts: [{ volumeId: "v", path: "/v", readonly: true }] }, /unexpected option "readonly"/],
    ];
    for (const [given, message] of mistakes) {
      await assert.rejects(
        client.sandbox(given),
        (error) => (error instanceof TypeError || error instanceof RangeError) && message.test(error.message),
      );
    }
  });

  it("needs the key, and never shows one", async () => {
    for (const apiKey of ["wrong", "two\nlines"]) {
      await using stranger = new Client({ ...options, apiKey });
      await assert.rejects(
        stranger.serverInfo(),
        (error) => error instanceof UnauthenticatedError && !error.message.includes(apiKey),
      );
    }
  });

  it("does not wait for a server that has never answered", async () => {
    const absent = setting("ABSENT");
    await using lost = new Client(options.httpUrl ? { httpUrl: absent } : { address: absent });
    await assert.rejects(lost.serverInfo({ deadlineMs: 30_000 }), ConnectionFailedError);
  });

  it("leaves no block's sandbox when it is closed before the block ends", async () => {
    const labels = { run: randomUUID() };
    const closing = new Client(options);
    await closing.sandbox({ labels });
    const lasting = await closing.createSandbox({ labels });
    await closing[Symbol.asyncDispose]();
    assert.deepEqual(
      (await client.listSandboxes({ labels })).map(({ id }) => id),
      [lasting.id],
    );
    await lasting[Symbol.asyncDispose]();
    await eventually(async () => !(await client.listSandboxes({ labels })).length);
  });

  it("ends its calls when it is closed", async () => {
    const closing = new Client(options);
    const waiting = (await closing.streamEvents({ sandboxId: "silent" })).next();
    closing.close();
    await assert.rejects(waiting, /the client is closed/);
    await assert.rejects(closing.serverInfo(), /the client is closed/);
  });
});
