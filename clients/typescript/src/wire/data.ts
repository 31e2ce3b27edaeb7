// The bytes that go to a sandbox, and come from one.
import type { Caller } from "./caller.js";
import { wrongType } from "./encoding.js";

/** Text is sent as UTF-8. Streams and iterables are read as they are sent, so they can be of any size. */
export type Data =
  | string
  | Uint8Array
  | ArrayBuffer
  | Blob
  | ReadableStream<Uint8Array | string>
  | Iterable<Uint8Array | string>
  | AsyncIterable<Uint8Array | string>;

export const CHUNK_BYTES = 256 * 1024;

/** Call it before the first `await`. A Node stream that fails while nobody listens would end the process. */
export function acceptData(name: string, data: Data): void {
  if (isRepeatable(data)) return;
  const isObject = typeof data === "object" && data !== null;
  if (!isObject || !(Symbol.iterator in data || Symbol.asyncIterator in data || "getReader" in data)) {
    throw wrongType(name, "text, bytes, a Blob, a stream or an iterable of bytes", data);
  }
  if ("on" in data && typeof data.on === "function") data.on("error", () => {});
}

/** Whether it can be read again from its beginning. */
export function isRepeatable(data: Data): data is string | Uint8Array | ArrayBuffer | Blob {
  return typeof data === "string" || ArrayBuffer.isView(data) || data instanceof ArrayBuffer || data instanceof Blob;
}

export function asBytes(name: string, data: string | Uint8Array | ArrayBuffer): Uint8Array {
  if (typeof data === "string") return new TextEncoder().encode(data);
  if (ArrayBuffer.isView(data)) return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  if (data instanceof ArrayBuffer) return new Uint8Array(data);
  throw wrongType(name, "text or bytes", data);
}

/** `data` in pieces that fit a message. A source that stalls does not outlast the call: it is closed. */
export async function* chunks(caller: Caller, data: Data): AsyncGenerator<Uint8Array, void> {
  const source = readerOf(data);
  const encoder = new PieceEncoder();
  try {
    for (let block; !(block = await caller.wait(() => source.read(), "waiting for data to send")).done;) {
      yield* cut(encoder.encode(block.value as Block));
    }
    yield* cut(encoder.flush());
  } finally {
    // Not awaited, since a generator ends only after the read that it is in.
    source.cancel().catch(() => {});
  }
}

function* cut(bytes: Uint8Array): Generator<Uint8Array, void> {
  for (let start = 0; start < bytes.length; start += CHUNK_BYTES) yield bytes.subarray(start, start + CHUNK_BYTES);
}

type Block = string | Uint8Array | ArrayBuffer;

function readerOf(data: Data): { read(): Promise<{ done?: boolean; value?: unknown }>; cancel(): Promise<void> } {
  // A stream's iterator cannot be ended during a read, but its reader can.
  if (typeof data === "object" && "getReader" in data) return data.getReader();
  const blocks = blocksOf(data);
  return {
    read: () => blocks.next(),
    async cancel() {
      // The same holds for the iterator of a Node stream.
      if (typeof data === "object" && "destroy" in data && typeof data.destroy === "function") data.destroy();
      await blocks.return();
    },
  };
}

async function* blocksOf(data: Exclude<Data, ReadableStream>): AsyncGenerator<Block, void> {
  if (data instanceof Blob) {
    for (let start = 0; start < data.size; start += CHUNK_BYTES)
      yield data.slice(start, start + CHUNK_BYTES).arrayBuffer();
  } else if (isRepeatable(data)) {
    yield data;
  } else {
    yield* data;
  }
}

/** Text may be cut between the two halves of a character such as an emoji. The first then waits for the second. */
class PieceEncoder {
  #half = "";

  encode(block: Block): Uint8Array {
    if (typeof block !== "string") {
      const bytes = asBytes("each piece of data", block);
      return this.#half ? concatenate([this.flush(), bytes]) : bytes;
    }
    const text = this.#half + block;
    this.#half = /[\ud800-\udbff]/.test(text.slice(-1)) ? text.slice(-1) : "";
    return new TextEncoder().encode(text.slice(0, text.length - this.#half.length));
  }

  flush(): Uint8Array {
    const bytes = new TextEncoder().encode(this.#half);
    this.#half = "";
    return bytes;
  }
}

export function concatenate(pieces: readonly Uint8Array[]): Uint8Array {
  const whole = new Uint8Array(pieces.reduce((size, piece) => size + piece.length, 0));
  let end = 0;
  for (const piece of pieces) {
    whole.set(piece, end);
    end += piece.length;
  }
  return whole;
}

/** A decoder that, unlike the default one, keeps a byte order mark. */
export function utf8Decoder(): { decode(data?: Uint8Array, options?: { stream: boolean }): string } {
  return new TextDecoder("utf-8", { ignoreBOM: true });
}
