// The server undoes a call whose caller has gone, but not one whose answer was already on its way. If the SDK chose
// the id, only the SDK can find what that call made.
import { DeadlineExceededError } from "../errors/reasons.js";
import { Caller, type CallOptions, CLEANUP } from "./caller.js";
import type { Connection } from "./connection.js";
import { sleep } from "./waiting.js";

// A script may exit on the error at once, so the clean-up gets a head start.
const HEAD_START_MS = 1000;

/** Whether a call with these options failed for its signal, its deadline or the closing of its client. */
export function wasGivenUp(connection: Connection, { signal }: CallOptions, error: unknown): boolean {
  return connection.closed || Boolean(signal?.aborted) || error instanceof DeadlineExceededError;
}

/** Never fails. If `undo` is slow it goes on in the background, even after the client is closed. */
export async function cleanUp(connection: Connection, undo: (caller: Caller) => Promise<unknown>): Promise<void> {
  const ended = new AbortController();
  void connection.keptOpenFor((lasting) => undo(Caller.of(lasting, CLEANUP))).then(() => ended.abort());
  await sleep(HEAD_START_MS, ended.signal).catch(() => {});
}
