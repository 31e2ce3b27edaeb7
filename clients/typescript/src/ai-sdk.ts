// Tools for the Vercel AI SDK. What a tool throws, the AI SDK shows to the model, which can then try again.
import { tool } from "ai";
import { z } from "zod";

import type { SandboxHandle } from "./index.js";

export interface SandboxToolOptions {
  /** How long a command or a cell may run; two minutes by default. */
  timeoutMs?: number;
  /** How much of an output or a file the model gets at once; 30,000 bytes by default. */
  maxOutputBytes?: number;
}

const MAX_MATCHES = 200;
const path = z.string().describe("Absolute, or relative to the sandbox's first working directory");

/** Tools that act in `box`, for `generateText`, `streamText` or an agent. The caller destroys the sandbox. */
export function sandboxTools(
  box: SandboxHandle,
  { timeoutMs = 120_000, maxOutputBytes = 30_000 }: SandboxToolOptions = {},
) {
  return {
    bash: tool({
      description:
        "Run a bash script in a Linux sandbox. The directory, variables and background jobs last from call to call. " +
        `It is killed after ${timeoutMs / 1000} s. Of a long output, the end is returned.`,
      inputSchema: z.object({ command: z.string() }),
      async execute({ command }, { abortSignal: signal }) {
        const { outcome, exitCode, output, truncated } = await box.exec(command, { timeoutMs, maxOutputBytes, signal });
        return { outcome, exitCode: exitCode ?? null, output, truncated };
      },
    }),
    python: tool({
      description:
        "Run a cell of Python in the sandbox, as in Jupyter. Variables last, and the last expression is shown.",
      inputSchema: z.object({ code: z.string() }),
      async execute({ code }, { abortSignal: signal }) {
        const cell = await box.runCode(code, { timeoutMs, maxOutputBytes, signal });
        const { outcome, ok, truncated, interpreterRestarted } = cell;
        const texts = cell.outputs.map(({ kind, text }) =>
          kind === "value" || kind === "display" ? `${text}\n` : text,
        );
        return { outcome, ok, output: texts.join("") || cell.startError, truncated, interpreterRestarted };
      },
    }),
    readFile: tool({
      description: "Read a text file in the sandbox. If the result has a nextOffset, pass it as offset to read on.",
      inputSchema: z.object({ path, offset: z.number().int().min(0).optional() }),
      async execute({ path, offset = 0 }, { abortSignal: signal }) {
        const bytes = await box.files.readBytes(path, { offset, length: maxOutputBytes + 1, signal });
        let end = Math.min(bytes.length, maxOutputBytes);
        // A page must not end within a character, which has at most three bytes after its first.
        while (end > Math.max(maxOutputBytes - 3, 1) && (bytes[end] & 0xc0) === 0x80) end--;
        const text = new TextDecoder().decode(bytes.subarray(0, end));
        return { text, nextOffset: end < bytes.length ? offset + end : null };
      },
    }),
    writeFile: tool({
      description: "Create or replace a text file in the sandbox, and create its parent directories.",
      inputSchema: z.object({ path, text: z.string() }),
      async execute({ path, text }, { abortSignal: signal }) {
        const file = await box.files.write(path, text, { signal });
        return { path: file.path, size: file.size };
      },
    }),
    editFile: tool({
      description: "Replace exact text in a file in the sandbox. It must occur once, unless replaceAll is set.",
      inputSchema: z.object({ path, oldText: z.string(), newText: z.string(), replaceAll: z.boolean().optional() }),
      async execute({ path, ...edit }, { abortSignal: signal }) {
        return { replacements: (await box.files.edit(path, edit, { signal })).replacements };
      },
    }),
    searchFiles: tool({
      description:
        "Find the lines that match a regular expression or, with no pattern, the names that match a glob such as *.py. " +
        "It leaves out .git and node_modules.",
      inputSchema: z.object({ pattern: z.string().optional(), glob: z.string().optional(), path: path.optional() }),
      async execute({ pattern = "", glob, path }, { abortSignal: signal }) {
        const exclude = [".git", "node_modules"];
        const { matches, truncated } = await box.files.search(pattern, {
          path,
          glob,
          exclude,
          maxResults: MAX_MATCHES,
          signal,
        });
        const lines = matches.map(({ path, lineNumber, line }) =>
          lineNumber ? `${path}:${lineNumber}:${line}` : path,
        );
        const bytes = new TextEncoder().encode(lines.join("\n"));
        const shown = new TextDecoder().decode(bytes.subarray(0, maxOutputBytes), { stream: true });
        return { matches: shown, truncated: truncated || bytes.length > maxOutputBytes };
      },
    }),
  };
}
