// From generated messages to plain objects. `plain` does at run time what `Plain` says.
import {
  create,
  type DescEnum,
  type DescField,
  type DescMessage,
  type Message,
  type MessageShape,
} from "@bufbuild/protobuf";
import { type Duration, durationMs, type Timestamp, timestampDate } from "@bufbuild/protobuf/wkt";

import type { CommandOutcome, CommandState, StartFailure } from "../gen/sandkeeper/v1/command_pb.js";
import type { FileChangeKind, FileType } from "../gen/sandkeeper/v1/file_service_pb.js";
import type {
  IdleAction,
  LogSource,
  NetworkMode,
  RestartPolicy,
  SandboxState,
} from "../gen/sandkeeper/v1/sandbox_pb.js";
import type { OutputStream } from "../gen/sandkeeper/v1/stream_pb.js";
import type { DeliveryState } from "../gen/sandkeeper/v1/webhook_service_pb.js";

// Protobuf makes every message field optional, but the server sets these wherever they occur.
const ALWAYS_SET = [
  "capabilities",
  "createTime",
  "data",
  "duration",
  "file",
  "limits",
  "modifyTime",
  "network",
  "resources",
  "spec",
  "time",
  "timestamp",
] as const;
type AlwaysSet = (typeof ALWAYS_SET)[number];

/** The words for an enum's values: `"timed_out"` for `CommandOutcome.TIMED_OUT`. */
export type Word<Enum> = Lowercase<Exclude<keyof Enum & string, "UNSPECIFIED">>;

/** A message with numbers for 64-bit integers, words for enums, `Date`s for times, and `...Ms` for durations. */
export type Plain<M> = {
  [K in keyof M as K extends AlwaysSet ? Key<M, K> : never]-?: Value<NonNullable<M[K]>>;
} & {
  [K in keyof M as K extends AlwaysSet | keyof Message ? never : Key<M, K>]: Value<NonNullable<M[K]>>;
};

type Key<M, K extends keyof M> = NonNullable<M[K]> extends Duration ? `${K & string}Ms` : K;

type Value<V> = [V] extends [bigint | Duration]
  ? number
  : [V] extends [Timestamp]
    ? Date
    : [V] extends [Message]
      ? Plain<V>
      : [V] extends [(infer Item)[]]
        ? Value<Item>[]
        : [V] extends [number]
          ? `${number}` extends `${V}`
            ? number
            : WordFor<V>
          : V;

type WordFor<V> = [V] extends [CommandOutcome]
  ? Word<typeof CommandOutcome>
  : [V] extends [CommandState]
    ? Word<typeof CommandState>
    : [V] extends [DeliveryState]
      ? Word<typeof DeliveryState>
      : [V] extends [FileChangeKind]
        ? Word<typeof FileChangeKind>
        : [V] extends [FileType]
          ? Word<typeof FileType>
          : [V] extends [IdleAction]
            ? Word<typeof IdleAction>
            : [V] extends [LogSource]
              ? Word<typeof LogSource>
              : [V] extends [NetworkMode]
                ? Word<typeof NetworkMode>
                : [V] extends [OutputStream]
                  ? Word<typeof OutputStream> | undefined
                  : [V] extends [RestartPolicy]
                    ? Word<typeof RestartPolicy>
                    : [V] extends [SandboxState]
                      ? Word<typeof SandboxState>
                      : [V] extends [StartFailure]
                        ? Word<typeof StartFailure> | undefined
                        : string;

export function plain<D extends DescMessage>(
  schema: D,
  message: MessageShape<D> = create(schema),
): Plain<MessageShape<D>> {
  const record: Record<string, unknown> = {};
  for (const field of schema.fields) {
    let value = (message as Record<string, unknown>)[field.localName];
    if (field.fieldKind === "message" && ALWAYS_SET.includes(field.localName as AlwaysSet))
      value ??= create(field.message);
    if (value === undefined) continue;
    const key = field.message?.typeName === "google.protobuf.Duration" ? `${field.localName}Ms` : field.localName;
    const converted = Array.isArray(value) ? value.map((item) => convert(field, item)) : convert(field, value);
    if (converted !== undefined) record[key] = converted;
  }
  return record as Plain<MessageShape<D>>;
}

function convert(field: DescField, value: unknown): unknown {
  if (field.enum) return wordFor(field.enum, value as number);
  if (field.message?.typeName === "google.protobuf.Duration") return durationMs(value as Duration);
  if (field.message?.typeName === "google.protobuf.Timestamp") return timestampDate(value as Timestamp);
  if (field.message) return plain(field.message, value as Message);
  return typeof value === "bigint" ? Number(value) : value;
}

/** UNSPECIFIED is the absence of a failure or of a stream. In other enums it stands for the first value. */
function wordFor(schema: DescEnum, number: number): string | undefined {
  if (number === 0 && ["StartFailure", "OutputStream"].includes(schema.name)) return undefined;
  return schema.value[number || 1]?.localName.toLowerCase() ?? "unknown";
}
