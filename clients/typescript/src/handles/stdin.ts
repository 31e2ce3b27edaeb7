// Standard input that does not fit a command's first request.
import { OverloadedError, StdinClosedError } from "../errors/reasons.js";
import { SessionService } from "../gen/sandkeeper/v1/session_service_pb.js";
import { type Caller, ignoring } from "../wire/caller.js";
import { acceptData, asBytes, CHUNK_BYTES, chunks, type Data } from "../wire/data.js";
import { Retries } from "../wire/retries.js";

export interface CommandName {
  sandboxId: string;
  commandId: string;
}

const { killCommand, writeStdin } = SessionService.method;
const SMALL_WRITE_BYTES = 16 * 1024;

/** What goes in the first request, or else what has to be streamed. */
export function split(stdin: Data | undefined): { inline?: Uint8Array; streamed?: Data } {
  if (stdin === undefined) return {};
  acceptData("stdin", stdin);
  const isShort = (typeof stdin === "string" || stdin instanceof Uint8Array) && stdin.length <= CHUNK_BYTES;
  return isShort ? { inline: asBytes("stdin", stdin) } : { streamed: stdin };
}

/** Each write names its offset, so that repeating it is safe. Without one, the sandbox is asked where to begin. */
export async function write(
  caller: Caller,
  name: CommandName,
  data: Data,
  close: boolean,
  offset?: bigint,
): Promise<void> {
  offset ??= (await caller.call(writeStdin, name)).nextOffset;
  for await (const piece of chunks(caller, data)) {
    await writePiece(caller, name, piece, offset);
    offset += BigInt(piece.length);
  }
  if (close) await caller.call(writeStdin, { ...name, offset, close });
}

/** If it is refused, it goes in small writes. What fills the sandbox may be waiting for this command. */
async function writePiece(caller: Caller, name: CommandName, data: Uint8Array, offset: bigint): Promise<void> {
  const retries = new Retries(caller.connection, { waitsForRoom: false });
  if (await caller.call(writeStdin, { ...name, data, offset }, retries).catch(ignoring(OverloadedError))) return;
  for (let done = 0; done < data.length; done += SMALL_WRITE_BYTES) {
    const part = data.subarray(done, done + SMALL_WRITE_BYTES);
    await caller.call(writeStdin, { ...name, data: part, offset: offset + BigInt(done) });
  }
}

/** Writes the input while the caller reads the output; one after the other would deadlock. */
export class Feeder {
  readonly #abandoned = new AbortController();
  #failure?: { error: unknown };

  constructor(caller: Caller, name: CommandName, data: Data) {
    void this.#feed(caller.until(this.#abandoned.signal), name, data);
  }

  throwIfFailed(): void {
    if (this.#failure) throw this.#failure.error;
  }

  abandon(): void {
    this.#abandoned.abort();
  }

  async #feed(caller: Caller, name: CommandName, data: Data): Promise<void> {
    try {
      // A command need not read all of its input.
      await write(caller, name, data, true, 0n).catch(ignoring(StdinClosedError));
    } catch (error) {
      this.#failure = { error };
      // If we only closed its input, the command would treat the part that it got as complete.
      await caller.call(killCommand, name).catch(() => {});
    }
  }
}
