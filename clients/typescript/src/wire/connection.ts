import type { Transport } from "@connectrpc/connect";

import { SandkeeperError } from "../errors/codes.js";

/** A way to a server: gRPC, or its HTTP port. */
export interface Channel {
  /** For messages. */
  address: string;
  transport: Transport;
  /** Ends the calls that are open. */
  close(): void;
}

/** What all the calls of one client share. */
export class Connection {
  /** Until the server has answered once, a failure to connect more likely means a wrong address. */
  answered = false;
  #closed = false;
  readonly #attempts = new Set<AbortController>();

  constructor(
    readonly channel: Channel,
    readonly retryForMs: number,
    readonly noWake: boolean,
  ) {}

  /** A controller that closing the client aborts. Its holder aborts it when done. */
  begin(): AbortController {
    if (this.#closed) throw closedError();
    const attempt = new AbortController();
    this.#attempts.add(attempt);
    attempt.signal.addEventListener("abort", () => this.#attempts.delete(attempt));
    return attempt;
  }

  close(): void {
    this.#closed = true;
    for (const attempt of this.#attempts) attempt.abort(closedError());
    this.channel.close();
  }
}

function closedError(): Error {
  return new SandkeeperError("the client is closed");
}
