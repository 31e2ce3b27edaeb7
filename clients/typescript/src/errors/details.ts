import { fromBinary } from "@bufbuild/protobuf";
import { BinaryReader, WireType } from "@bufbuild/protobuf/wire";
import { durationMs, DurationSchema } from "@bufbuild/protobuf/wkt";
import { ConnectError } from "@connectrpc/connect";

import { SandkeeperError } from "./codes.js";

export interface ErrorDetails {
  /** A stable name such as `SANDBOX_NOT_FOUND`. Empty if the error did not come from the server. */
  reason: string;
  /** Facts about the error, such as `field` or `phase`. */
  metadata: Record<string, string>;
  /** How long to wait before trying again, where waiting helps. */
  retryDelayMs?: number;
}

/** Reads the `google.rpc.ErrorInfo` and `RetryInfo` of anything that a call threw. */
export function errorDetails(error: unknown): ErrorDetails {
  if (error instanceof SandkeeperError) {
    const { reason, metadata, retryDelayMs } = error;
    return { reason, metadata, retryDelayMs };
  }
  const details: ErrorDetails = { reason: "", metadata: {} };
  const text = (bytes?: Uint8Array) => new TextDecoder().decode(bytes);
  for (const detail of error instanceof ConnectError ? error.details : []) {
    if (!("type" in detail)) continue;
    for (const [number, bytes] of lengthDelimitedFields(detail.value)) {
      if (detail.type === "google.rpc.ErrorInfo" && number === 1) {
        details.reason = text(bytes);
      } else if (detail.type === "google.rpc.ErrorInfo" && number === 3) {
        const entry = new Map(lengthDelimitedFields(bytes));
        details.metadata[text(entry.get(1))] = text(entry.get(2));
      } else if (detail.type === "google.rpc.RetryInfo" && number === 1) {
        details.retryDelayMs = durationMs(fromBinary(DurationSchema, bytes));
      }
    }
  }
  return details;
}

// protobuf-es ships no google.rpc schemas, and three fields do not justify carrying them.
function* lengthDelimitedFields(message: Uint8Array): Generator<[number, Uint8Array]> {
  const reader = new BinaryReader(message);
  while (reader.pos < reader.len) {
    const [number, type] = reader.tag();
    if (type === WireType.LengthDelimited) yield [number, reader.bytes()];
    else reader.skip(type);
  }
}
