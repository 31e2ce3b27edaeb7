import { clone, create, type MessageInitShape } from "@bufbuild/protobuf";
import { type Client, Code, ConnectError } from "@connectrpc/connect";

import { errorDetails } from "./errors/details.js";
import {
  type LifecycleEvent,
  WatchLifecycleEventsRequestSchema as RequestSchema,
} from "./gen/sandkeeper/v1/event_pb.js";
import type { SandboxService } from "./gen/sandkeeper/v1/sandbox_service_pb.js";
import { isBrokenConnection } from "./wire/status.js";
import { sleep } from "./wire/waiting.js";

export interface WatchOptions {
  /** Aborting it ends the watch without an error. */
  signal?: AbortSignal;
  /** Called once everything up to a cursor has been handled. Save the cursor to resume in another process. */
  onCursor?: (cursor: string) => void | Promise<void>;
}

const FIRST_PAUSE_MS = 100;
const LONGEST_PAUSE_MS = 5_000;

export async function* watchEvents(
  sandboxes: Client<typeof SandboxService>,
  init: MessageInitShape<typeof RequestSchema>,
  { signal, onCursor }: WatchOptions,
  clientClosed: AbortSignal,
): AsyncGenerator<LifecycleEvent, void> {
  const request = clone(RequestSchema, create(RequestSchema, init));
  // Leaving a loop over a Connect stream does not cancel the call; only a signal does.
  const left = new AbortController();
  const ended = AbortSignal.any([left.signal, clientClosed]);
  // Node may collect an `AbortSignal.timeout` that only `AbortSignal.any` refers to, and then it never fires.
  const leave = () => left.abort();
  if (signal?.aborted) leave();
  signal?.addEventListener("abort", leave);
  try {
    for (let pause = FIRST_PAUSE_MS; !ended.aborted; pause = Math.min(2 * pause, LONGEST_PAUSE_MS)) {
      const responses = sandboxes.watchLifecycleEvents(request, { signal: ended })[Symbol.asyncIterator]();
      for (let response; (response = await nextUnlessBroken(responses)); pause = FIRST_PAUSE_MS) {
        if (response.message.case === "event") yield response.message.value;
        request.cursor = response.cursor;
        request.fromBeginning = false;
        await onCursor?.(response.cursor);
      }
      await sleep(pause * (0.5 + Math.random() / 2), ended).catch(() => {});
    }
  } finally {
    signal?.removeEventListener("abort", leave);
    leave();
  }
}

async function nextUnlessBroken<T>(responses: AsyncIterator<T>): Promise<T | undefined> {
  try {
    return (await responses.next()).value;
  } catch (error) {
    const failure = ConnectError.from(error);
    const fromServer = errorDetails(error).reason !== "";
    if (fromServer ? failure.code === Code.Unavailable : isBrokenConnection(failure)) return undefined;
    throw error;
  }
}
