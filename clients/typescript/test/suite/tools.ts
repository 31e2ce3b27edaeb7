import assert from "node:assert/strict";
import { after, before, describe, it } from "node:test";

import { generateText, stepCountIs } from "ai";
import { MockLanguageModelV3 } from "ai/test";
import type { SandboxHandle } from "sandkeeper";
import { type SandboxToolOptions, sandboxTools } from "sandkeeper/ai-sdk";

import { client, eventually } from "./connection.js";

const usage = {
  inputTokens: { total: 0, noCache: 0, cacheRead: 0, cacheWrite: 0 },
  outputTokens: { total: 0, text: 0, reasoning: 0 },
};

describe("the AI SDK's tools", () => {
  let box: SandboxHandle;
  before(async () => (box = await client.sandbox()));
  after(() => box.destroy());

  /** Has a mock model make one call in each step. Returns what the model was then shown of each. */
  async function shownAfter(calls: [string, object][], options?: SandboxToolOptions, abortSignal?: AbortSignal) {
    let step = 0;
    const model = new MockLanguageModelV3({
      async doGenerate() {
        const [toolName, input] = calls[step++] ?? [];
        const call = { type: "tool-call" as const, toolCallId: `${step}`, toolName, input: JSON.stringify(input) };
        const finishReason = { unified: toolName ? ("tool-calls" as const) : ("stop" as const), raw: undefined };
        return { content: toolName ? [call] : [], finishReason, usage, warnings: [] };
      },
    });
    await generateText({
      model,
      tools: sandboxTools(box, options),
      prompt: "Go.",
      stopWhen: stepCountIs(20),
      abortSignal,
    });
    const results = model.doGenerateCalls
      .at(-1)!
      .prompt.flatMap((message) => (message.role === "tool" ? message.content : []));
    return results.map((result) => ("output" in result && "value" in result.output ? result.output.value : result));
  }

  it("write, edit, find and run a file", async () => {
    const shown = await shownAfter([
      ["writeFile", { path: "app/run.sh", text: "echo helo\n" }],
      ["editFile", { path: "app/run.sh", oldText: "helo", newText: "hello" }],
      ["searchFiles", { pattern: "hel+o" }],
      ["searchFiles", { glob: "*.sh" }],
      ["readFile", { path: "app/run.sh" }],
      ["bash", { command: "cd app" }],
      ["bash", { command: "sh run.sh; (exit 2)" }],
      ["python", { code: "x = 6" }],
      ["python", { code: "x * 7" }],
    ]);
    assert.deepEqual(shown, [
      { path: "/workspace/app/run.sh", size: 10 },
      { replacements: 1 },
      { matches: "/workspace/app/run.sh:1:echo hello", truncated: false },
      { matches: "/workspace/app/run.sh", truncated: false },
      { text: "echo hello\n", nextOffset: null },
      { outcome: "exited", exitCode: 0, output: "", truncated: false },
      { outcome: "exited", exitCode: 2, output: "hello\n", truncated: false },
      { outcome: "exited", ok: true, output: "", truncated: false, interpreterRestarted: false },
      { outcome: "exited", ok: true, output: "42\n", truncated: false, interpreterRestarted: false },
    ]);
  });

  it("show the model its mistakes, and go on", async () => {
    const [missing, malformed] = await shownAfter([
      ["readFile", { path: "absent" }],
      ["bash", { script: "true" }],
    ]);
    assert.match(String(missing), /absent/);
    assert.match(String(malformed), /command/);
  });

  it("bound time and output, and page a file between characters", async () => {
    await box.files.write("long", "aaaé€z");
    const calls: [string, object][] = [0, 3, 5].map((offset) => ["readFile", { path: "long", offset }]);
    const shown = await shownAfter([...calls, ["bash", { command: "echo 123456; sleep 999" }]], {
      maxOutputBytes: 4,
      timeoutMs: 5000, // A busy host may delay the echo by seconds.
    });
    assert.deepEqual(shown.slice(0, 3), [
      { text: "aaa", nextOffset: 3 },
      { text: "é", nextOffset: 5 },
      { text: "€z", nextOffset: null },
    ]);
    assert.match(JSON.stringify(shown[3]), /"timed_out".*"output":"456\\n","truncated":true/);
  });

  it("kill the command when the run is aborted", async () => {
    const run = new AbortController();
    const running = shownAfter([["bash", { command: "touch /tmp/begun; sleep 999" }]], {}, run.signal).catch(() => {});
    await eventually(() => box.files.exists("/tmp/begun"));
    run.abort();
    await running;
    assert.equal((await (await box.listCommands()).at(-1)!.wait()).outcome, "cancelled");
  });
});
