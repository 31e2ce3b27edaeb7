// Reading a sandbox's log.
import { LogEntrySchema } from "../gen/sandkeeper/v1/sandbox_pb.js";
import { SandboxService } from "../gen/sandkeeper/v1/sandbox_service_pb.js";
import type { LogLine } from "../records.js";
import type { Caller } from "../wire/caller.js";
import { plain } from "../wire/decoding.js";

const ALL = 2 ** 31 - 1;

export async function lastLines(caller: Caller, sandboxId: string, tail: number): Promise<LogLine[]> {
  const { entries } = await caller.call(SandboxService.method.getLogs, { sandboxId, tail: Math.min(tail, ALL) });
  return entries.map((entry) => plain(LogEntrySchema, entry));
}

export async function* streamLines(
  caller: Caller,
  sandboxId: string,
  { tail, cursor, follow }: { tail: number; cursor?: string; follow: boolean },
): AsyncGenerator<LogLine, void> {
  const request = { sandboxId, noFollow: !follow, cursor, tail: undefined as number | undefined };
  // Find a cursor first. Without one, a reconnection before the first line could skip lines.
  if (!cursor) {
    const [newest] = tail < ALL ? await lastLines(caller, sandboxId, 1) : [];
    if (!newest) request.tail = ALL;
    else if (tail === 0) request.cursor = newest.cursor;
    else request.tail = tail;
  }
  for await (const { message } of caller.stream(SandboxService.method.streamLogs, request)) {
    if (message.case !== "entry") continue;
    [request.cursor, request.tail] = [message.value.cursor, undefined];
    yield plain(LogEntrySchema, message.value);
  }
}
