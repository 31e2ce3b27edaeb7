// The suite is run by tests/integration/sdks/test_typescript.py, once over gRPC and once over fetch.
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

import { Client, type ClientOptions } from "sandkeeper";

/** A missing one must not become a default, which would name somebody else's server or registry. */
export function setting(name: string): string {
  return process.env[name] || assert.fail(`${name} is not set`);
}

export const options: ClientOptions = JSON.parse(setting("CLIENT_OPTIONS"));
/** It is never closed, so the suite's exit shows that an idle client holds up no process. */
export const client = new Client(options);

export async function all<T>(items: AsyncIterable<T>): Promise<T[]> {
  const found = [];
  for await (const item of items) found.push(item);
  return found;
}

export async function eventually(condition: () => Promise<unknown>): Promise<void> {
  const signal = AbortSignal.timeout(60_000);
  while (!(await condition())) await sleep(20, undefined, { signal });
}

/** A source that gives one piece and then waits for ever. */
export async function* stalling(): AsyncGenerator<string> {
  yield "part";
  await new Promise(() => {});
}

export async function* failing(error: Error): AsyncGenerator<string> {
  yield "part";
  throw error;
}
