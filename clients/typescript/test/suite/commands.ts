import assert from "node:assert/strict";
import { createHash, randomBytes } from "node:crypto";
import { createReadStream } from "node:fs";
import { after, before, describe, it } from "node:test";

import {
  CodeFailedError,
  CommandExitedError,
  CommandFailedError,
  DeadlineExceededError,
  type SandboxHandle,
} from "sandkeeper";

import { all, client, eventually, failing, stalling } from "./connection.js";

describe("commands", () => {
  let box: SandboxHandle;
  before(async () => (box = await client.sandbox()));
  after(() => box.destroy());
  const outcomeOf = async (commandId: string) => (await (await box.getCommand(commandId)).wait()).outcome;

  it("returns a failure as a plain result, or throws it with check", async () => {
    const script = "printf '\\xef\\xbb\\xbfa\\xff'; echo oops >&2; (exit 3)";
    const result = await box.exec(script);
    assert.deepEqual(structuredClone(result), result);
    assert.deepEqual(
      [result.outcome, result.exitCode, result.ok, result.stdout],
      ["exited", 3, false, "\ufeffa\ufffd"],
    );
    assert.deepEqual([...result.stdoutBytes], [0xef, 0xbb, 0xbf, 97, 0xff]);
    await assert.rejects(box.exec(script, { check: true }), (error) => {
      return error instanceof CommandFailedError && error.result.exitCode === 3 && /code 3: "oops"/.test(error.message);
    });
    assert.equal((await box.exec(["no-such-program"])).startFailure, "not_found");
    assert.equal((await box.exec("")).ok, true);
  });

  it("keeps a shell's state, and gives an array to no shell", async () => {
    await using session = await box.createSession({ cwd: "/tmp", env: { WHO: "world" } });
    await session.exec("greeting=hello");
    assert.equal((await session.exec("echo $greeting $WHO $PWD")).stdout, "hello world /tmp\n");
    assert.equal((await session.exec(["echo", "$WHO; x"])).stdout, "$WHO; x\n");
    assert.equal((await box.exec("echo $greeting$A$B", { env: { A: "a" }, secretEnv: { B: "b" } })).stdout, "ab\n");
    assert.equal((await box.getSession(session.id)).info.cwd, "/tmp");
  });

  it("deletes a session with its block", async () => {
    {
      await using session = await box.createSession({ sessionId: "short" });
      assert.ok((await box.listSessions()).some(({ id }) => id === session.id));
    }
    await assert.rejects(box.getSession("short"), { reason: "SESSION_NOT_FOUND" });
  });

  it("keeps the order of the two outputs, and the end of a long one", async () => {
    const script = "echo 1; read; echo 2 >&2; read; echo 3";
    const job = await box.spawn(script, { openStdin: true });
    for await (const piece of job.stream()) if (piece.text !== "3\n") await job.writeStdin("\n");
    assert.equal((await job.wait()).output, "1\n2\n3\n");
    const whole = (await box.exec("seq 200000")).stdout;
    for (const maxOutputBytes of [1, 7, 65_536, 1_000_000, whole.length]) {
      const { stdout, truncated } = await box.exec("seq 200000", { maxOutputBytes });
      assert.ok(stdout === whole.slice(-maxOutputBytes));
      assert.equal(truncated, maxOutputBytes < whole.length);
    }
  });

  it("streams text whose characters are split between pieces", async () => {
    const job = await box.spawn("printf '\\xc3'; read; printf '\\xa9'", { openStdin: true });
    const output = job.stream();
    assert.equal((await output.next()).value?.text, "");
    assert.throws(() => output.result, /read the stream to its end/);
    await job.writeStdin("\n", { close: true });
    assert.deepEqual(
      (await all(output)).map((piece) => piece.text),
      ["é"],
    );
    assert.equal(output.result.ok, true);
  });

  it("takes input of any size and kind while it reads the output", async () => {
    const data = randomBytes(6 << 20);
    assert.ok(data.equals((await box.exec(["cat"], { stdin: data })).stdoutBytes));
    const digest = createHash("md5").update(data).digest("hex");
    assert.match((await (await box.spawn(["md5sum"], { stdin: new Blob([data]) })).wait()).stdout, new RegExp(digest));
    for (const stdin of ["ab", ["a", Uint8Array.of(98)], new Blob(["ab"]).stream(), Uint8Array.of(97, 98).buffer]) {
      assert.equal((await box.exec(["cat"], { stdin })).stdout, "ab");
    }
    assert.equal((await box.exec(["head", "-c2"], { stdin: stalling() })).stdout, "pa");
    assert.equal((await box.exec(["true"], { stdin: data })).ok, true);
  });

  it("kills a command whose input fails, so that it takes no part for the whole", async () => {
    const failure = new Error("the source broke");
    await assert.rejects(box.exec("cat && touch whole", { stdin: failing(failure) }), failure);
    await assert.rejects(box.spawn("cat && touch whole", { stdin: failing(failure) }), failure);
    await assert.rejects(box.exec("cat && touch whole", { stdin: createReadStream("/no/such/file") }), {
      code: "ENOENT",
    });
    await assert.rejects(box.spawn(["cat"], { stdin: stalling(), deadlineMs: 500 }), DeadlineExceededError);
    assert.equal(await box.files.exists("whole"), false);
  });

  it("kills a command whose caller leaves, aborts or runs out of time", async () => {
    for await (const _ of box.stream("echo up; sleep 999", { commandId: "left", deadlineMs: 3_600_000 })) break;
    assert.equal(await outcomeOf("left"), "cancelled");

    const [controller, reason] = [new AbortController(), new Error("enough")];
    const aborted = box.exec("touch begun; sleep 999", { commandId: "aborted", signal: controller.signal });
    await eventually(() => box.files.exists("begun"));
    controller.abort(reason);
    await assert.rejects(aborted, reason);
    assert.equal(await outcomeOf("aborted"), "cancelled");
    await assert.rejects(box.exec("touch never", { signal: controller.signal }), reason);

    await assert.rejects(box.exec("sleep 999", { deadlineMs: 500 }), DeadlineExceededError);
    await assert.rejects(box.exec("touch never", { deadline: new Date(0) }), DeadlineExceededError);
    assert.equal((await box.exec("sleep 999", { timeoutMs: 50 })).outcome, "timed_out");
    assert.equal((await box.exec("test ! -e never", { deadlineMs: 2 ** 40 })).ok, true);
  });

  it("ends a waiting loop when its stream is closed", async () => {
    const output = box.stream("echo up; sleep 999");
    await output.next();
    const waiting = output.next();
    await output.close();
    assert.equal((await waiting).done, true);
  });

  it("waits for, signals and kills a background command", async () => {
    const job = await box.spawn(["sleep", "999"]);
    await assert.rejects(job.wait({ timeoutMs: 50 }), /still running after 50 ms/);
    await assert.rejects(job.kill({ signalNumber: 0 }), RangeError);
    assert.equal((await job.refresh()).state, "running");
    await job.kill({ signalNumber: 9 });
    assert.equal((await job.wait()).signal, 9);
    assert.equal((await job.wait({ timeoutMs: 0 })).signal, 9);
    assert.equal((await (await box.spawn(["sleep", "999"])).kill()).result?.outcome, "cancelled");
    assert.ok((await box.listCommands()).some(({ id }) => id === job.id));
  });

  it("returns what is left of an output that the sandbox could not keep whole", async () => {
    const size = (await client.serverInfo()).limits.spoolBytes * 3;
    const job = await box.spawn(`head -c ${size} /dev/zero; echo end`);
    await eventually(async () => (await job.refresh()).result);
    const { truncated, stdout } = await job.wait();
    assert.ok(truncated && stdout.endsWith("\0end\n"));
  });

  it("runs on a terminal that can be resized", async () => {
    const job = await box.spawn("stty -echo; stty size; read; stty size", { terminal: { rows: 30, columns: 100 } });
    await using output = job.stream();
    await output.next();
    await job.resize({ rows: 40, columns: 120 });
    await job.writeStdin("\n");
    assert.equal((await job.wait()).stdout, "30 100\r\n40 120\r\n");
  });

  it("serves a port from a service that comes back after a stop", async () => {
    const service = await box.spawn(["python3", "-m", "http.server", "8000"], { service: true });
    await box.files.write("page.txt", "served");
    await box.stop({ gracePeriodMs: 100 });
    await box.waitForPort(8000, { httpPath: "/page.txt" });
    const url = await box.exposePort(8000);
    assert.deepEqual((await box.refresh()).ports, [{ port: 8000, url }]);
    await box.unexposePort(8000);
    assert.deepEqual((await box.refresh()).ports, []);
    await service.kill();
    await assert.rejects(box.waitForPort(8001, { commandId: (await box.spawn(["false"])).id }), CommandExitedError);
    await assert.rejects(box.waitForPort(8001, { timeoutMs: 200 }), DeadlineExceededError);
  });

  it("runs cells of Python", async () => {
    const figure = "class Figure:\n  def _repr_png_(self): return b'png'\nx = 6; print('hi'); display(Figure())";
    const first = await box.runCode(figure);
    assert.deepEqual([first.stdout, first.images.map((png) => [...png])], ["hi\n", [[112, 110, 103]]]);
    assert.equal((await box.runCode("x * 7")).value?.text, "42");
    assert.equal((await box.runCode("1 / 0")).error?.name, "ZeroDivisionError");
    await assert.rejects(box.runCode("1 / 0", { check: true }), CodeFailedError);
    await assert.rejects(box.runCode("raise OSError(chr(27) + '[2J')", { check: true }), /OSError: \\x1b\[2J/);
    const outputs = box.streamCode("display(x); x");
    assert.deepEqual(
      (await all(outputs)).map(({ kind, text }) => `${kind} ${text}`),
      ["display 6", "value 6"],
    );
    assert.deepEqual([outputs.result.ok, outputs.result.interpreterRestarted], [true, false]);
  });
});
