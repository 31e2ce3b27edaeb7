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
  /** Set once the server has shown that it is later than the first release. */
  knowsNewerOptions = false;
  /** The sandboxes that `Client.sandbox` made and that have yet to be destroyed: their ids, by uid. */
  readonly openBlocks = new Map<string, string>();
  #closed = false;
  readonly #attempts = new Set<AbortController>();
  readonly #cleanups = new Set<Promise<void>>();

  constructor(
    readonly channel: Channel,
    readonly retryForMs: number,
    readonly noWake: boolean,
  ) {}

  get closed(): boolean {
    return this.#closed;
  }

  /** A controller that closing the client aborts. Its holder aborts it when done. */
  begin(): AbortController {
    if (this.#closed) throw closedError();
    const attempt = new AbortController();
    this.#attempts.add(attempt);
    attempt.signal.addEventListener("abort", () => this.#attempts.delete(attempt));
    return attempt;
  }

  /** Runs a clean-up, on a connection that `close` does not end. Its failure is dropped. */
  keptOpenFor(cleanUp: (lasting: Connection) => Promise<unknown>): Promise<void> {
    const forget = () => {
      this.#cleanups.delete(running);
      this.#closeChannelIfDone();
    };
    const running = cleanUp(new Connection(this.channel, this.retryForMs, this.noWake)).then(forget, forget);
    this.#cleanups.add(running);
    return running;
  }

  async cleanedUp(): Promise<void> {
    // The calls that `close` has just ended need a turn in which to begin their clean-up.
    await new Promise((resolve) => setTimeout(resolve));
    await Promise.all(this.#cleanups);
  }

  close(): void {
    this.#closed = true;
    for (const attempt of this.#attempts) attempt.abort(closedError());
    this.#closeChannelIfDone();
  }

  #closeChannelIfDone(): void {
    if (this.#closed && !this.#cleanups.size) this.channel.close();
  }
}

function closedError(): Error {
  return new SandkeeperError("the client is closed");
}
