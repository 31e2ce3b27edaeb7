// What streaming calls return.
import type { Caller } from "../wire/caller.js";

/** It yields `undefined` where there is no item to show, as when the call has begun. */
export type Opener<Item, End> = (caller: Caller) => AsyncGenerator<Item | undefined, End>;

const DONE = { done: true, value: undefined } as const;

/** An async iterator whose call ends when the loop or an `await using` block is left, or at `close`. */
export class Stream<Item> implements AsyncIterableIterator<Item>, AsyncDisposable {
  readonly #closed = new AbortController();
  readonly #source: AsyncGenerator<Item | undefined, unknown>;

  /** @internal */
  constructor(caller: Caller, open: Opener<Item, unknown>) {
    this.#source = open(caller.until(this.#closed.signal));
  }

  /** @internal For a source whose first `undefined` says that nothing later will be missed. */
  async begun(): Promise<this> {
    await this.#source.next();
    return this;
  }

  async next(): Promise<IteratorResult<Item, undefined>> {
    try {
      for (let step; !(step = await this.#source.next()).done;) {
        if (step.value !== undefined) return { done: false, value: step.value };
      }
    } catch (error) {
      if (!this.#closed.signal.aborted) throw error;
    }
    return DONE;
  }

  async return(): Promise<IteratorResult<Item, undefined>> {
    await this.close();
    return DONE;
  }

  /** Ends the call. A loop that is waiting for an item ends without an error. */
  async close(): Promise<void> {
    this.#closed.abort();
    await this.#source.return(undefined);
  }

  [Symbol.asyncIterator](): this {
    return this;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

/** The output of a command or a cell, and then its `result`. */
export class OutputReader<Item, End> extends Stream<Item> {
  readonly commandId: string;
  readonly #end: { result?: End };

  /** @internal */
  constructor(caller: Caller, commandId: string, open: Opener<Item, End>) {
    const end: { result?: End } = {};
    super(caller, async function* (caller) {
      end.result = yield* open(caller);
    });
    this.commandId = commandId;
    this.#end = end;
  }

  get result(): End {
    if (!this.#end.result) throw new Error("the result comes after the output; read the stream to its end first");
    return this.#end.result;
  }
}
