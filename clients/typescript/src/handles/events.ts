// Reading the journal of lifecycle events.
import { LifecycleEventSchema } from "../gen/sandkeeper/v1/event_pb.js";
import { SandboxService } from "../gen/sandkeeper/v1/sandbox_service_pb.js";
import type { Labels } from "../options.js";
import type { EventInfo } from "../records.js";
import { Caller, type CallOptions, PAGE_SIZE } from "../wire/caller.js";
import type { Connection } from "../wire/connection.js";
import { plain } from "../wire/decoding.js";
import { textMap, texts } from "../wire/encoding.js";
import { Retries } from "../wire/retries.js";
import { Stream } from "./streams.js";

export interface EventOptions extends CallOptions {
  sandboxId?: string;
  eventTypes?: readonly string[];
  /** Only events that have all these labels. */
  labels?: Labels;
  /** Begin after this. */
  cursor?: string;
}

/** Events as they happen. It waits for an absent server for as long as it takes. */
export class EventStream extends Stream<EventInfo> {
  readonly #position: { cursor: string };

  /** @internal */
  constructor(connection: Connection, { fromBeginning, ...options }: EventOptions & { fromBeginning?: boolean }) {
    const [filter, caller] = filterOf(connection, options);
    const request = { ...filter, fromBeginning: fromBeginning && !filter.cursor };
    super(caller, async function* (caller) {
      const retries = new Retries(connection, { patienceMs: Infinity });
      for await (const { cursor, message } of caller.stream(
        SandboxService.method.watchLifecycleEvents,
        request,
        retries,
      )) {
        [request.cursor, request.fromBeginning] = [cursor, false];
        yield message.case === "event" ? plain(LifecycleEventSchema, message.value) : undefined;
      }
    });
    this.#position = request;
  }

  /** Where another stream would go on with no gap or repeat. It also advances while nothing matches. */
  get cursor(): string {
    return this.#position.cursor;
  }
}

export function pastEvents(
  connection: Connection,
  { limit = Infinity, newestFirst, ...options }: EventOptions & { limit?: number; newestFirst?: boolean },
): Stream<EventInfo> {
  const [filter, caller] = filterOf(connection, options);
  return new Stream(caller, async function* (caller) {
    for (let wanted = limit, cursor = filter.cursor; wanted > 0;) {
      const request = { ...filter, cursor, newestFirst, limit: Math.min(wanted, PAGE_SIZE) };
      const page = await caller.call(SandboxService.method.listLifecycleEvents, request);
      yield* page.events.map((event) => plain(LifecycleEventSchema, event));
      wanted = page.hasMore ? wanted - page.events.length : 0;
      cursor = page.nextCursor;
    }
  });
}

function filterOf(connection: Connection, { sandboxId, eventTypes, labels, cursor = "", ...rest }: EventOptions) {
  const filter = { sandboxId, eventTypes: texts("eventTypes", eventTypes), labels: textMap("labels", labels), cursor };
  return [filter, Caller.of(connection, rest)] as const;
}
