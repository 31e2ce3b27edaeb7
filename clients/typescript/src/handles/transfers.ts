// The streams that carry files and archives.
import { FileService } from "../gen/sandkeeper/v1/file_service_pb.js";
import type { Caller } from "../wire/caller.js";
import { chunks, type Data, isRepeatable } from "../wire/data.js";
import type { Source } from "../platform/contract.js";
import { Retries } from "../wire/retries.js";

/** Called with the number of bytes that the transfer has moved so far. */
export type OnProgress = (bytes: number) => void;

/** Data to upload, and whether a second attempt would read the same. */
export interface Payload {
  repeatable: boolean;
  read(): Data;
}

interface Address {
  sandboxId: string;
  path: string;
  user: string;
}

export function payloadOf(data: Data): Payload {
  return { repeatable: isRepeatable(data), read: () => data };
}

export function payloadFrom(source: Source): Payload {
  return { repeatable: source.kind !== "pipe", read: source.read };
}

export function sendFile(
  caller: Caller,
  header: Address & { mode?: number },
  payload: Payload,
  onProgress?: OnProgress,
) {
  return sending(caller, payload, (data) =>
    caller.upload(FileService.method.writeFile, (caller) => headed(caller, header, data, onProgress)),
  );
}

export function sendArchive(caller: Caller, header: Address, payload: Payload, onProgress?: OnProgress) {
  return sending(caller, payload, (data) =>
    caller.upload(FileService.method.uploadArchive, (caller) => headed(caller, header, data, onProgress)),
  );
}

export function sending<T>(caller: Caller, payload: Payload, upload: (data: Data) => Promise<T>): Promise<T> {
  const attempt = () => upload(payload.read());
  return payload.repeatable ? caller.retrying(attempt) : attempt();
}

/** The messages of an upload after any header. */
export async function* committed(caller: Caller, data: Data, onProgress?: OnProgress) {
  for await (const value of counted(chunks(caller, data), onProgress))
    yield { message: { case: "data" as const, value } };
  yield { message: { case: "commit" as const, value: {} } };
}

async function* headed<Header>(caller: Caller, header: Header, data: Data, onProgress?: OnProgress) {
  yield { message: { case: "header" as const, value: header } };
  yield* committed(caller, data, onProgress);
}

/** A lost connection is an error, since resuming could join two versions of the file. */
export async function* receiveFile(caller: Caller, request: Address & { offset?: bigint; length?: bigint }) {
  const retries = new Retries(caller.connection, { patienceMs: 0 });
  for await (const { message } of caller.stream(FileService.method.readFile, request, retries)) {
    if (message.case === "data") yield message.value;
  }
}

export async function* receiveArchive(caller: Caller, request: Address) {
  const retries = new Retries(caller.connection, { patienceMs: 0 });
  for await (const { message } of caller.stream(FileService.method.downloadArchive, request, retries)) {
    if (message.case === "data") yield message.value;
  }
}

export async function* counted(pieces: AsyncIterable<Uint8Array>, onProgress?: OnProgress) {
  let moved = 0;
  for await (const piece of pieces) {
    yield piece;
    moved += piece.length;
    onProgress?.(moved);
  }
}
