// Calls with a deadline, a signal, typed errors, and retries where the method's author says that they are safe.
import type {
  DescMessage,
  DescMethodClientStreaming,
  DescMethodServerStreaming,
  DescMethodStreaming,
  DescMethodUnary,
  MessageInitShape as Init,
  MessageShape as Shape,
} from "@bufbuild/protobuf";

import { ConnectionFailedError, SandkeeperError, ServerOutdatedError } from "../errors/codes.js";
import { errorDetails } from "../errors/details.js";
import { DeadlineExceededError } from "../errors/reasons.js";
import { SandboxService } from "../gen/sandkeeper/v1/sandbox_service_pb.js";
import type { Connection } from "./connection.js";
import { milliseconds, refuseUnknown } from "./encoding.js";
import { Retries } from "./retries.js";
import { translate } from "./status.js";
import { isFirstRelease, newerOptions } from "./versions.js";
import { sleep, unlessAborted } from "./waiting.js";

/** What every method of a handle takes. */
export interface CallOptions {
  /** Aborting it ends the call, which throws the signal's reason. */
  signal?: AbortSignal;
  /** The call throws `DeadlineExceededError` after this long, retries included. */
  deadlineMs?: number;
  /** The same as a moment, which several calls can share. */
  deadline?: Date;
}

export const PAGE_SIZE = 1000;
/** Clean-up has a deadline of its own and no signal, since it often runs because the caller gave up. */
export const CLEANUP: CallOptions = { deadlineMs: 30_000 };
// A longer timer would fire at once.
const LONGEST_TIMER_MS = 2 ** 31 - 1;

/** Makes the RPCs for one call of a method of the SDK. */
export class Caller {
  private constructor(
    readonly connection: Connection,
    private readonly signals: readonly AbortSignal[],
    private readonly expiry: number,
  ) {}

  /** `options` are those that the method has not taken for itself, so any other is a mistake. */
  static of(connection: Connection, options: CallOptions = {}): Caller {
    if (typeof options !== "object") throw new TypeError(`the options must be an object, not ${typeof options}`);
    const { signal, deadlineMs, deadline, ...others } = options;
    refuseUnknown(others);
    return new Caller(connection, signal ? [signal] : [], Infinity)
      .within(milliseconds("deadlineMs", deadlineMs ?? Infinity))
      .within(milliseconds("deadline", deadline ? deadline.getTime() - Date.now() : Infinity));
  }

  within(deadlineMs: number): Caller {
    return new Caller(this.connection, this.signals, Math.min(this.expiry, performance.now() + deadlineMs));
  }

  until(signal: AbortSignal): Caller {
    return new Caller(this.connection, [...this.signals, signal], this.expiry);
  }

  /** For a request that is safe to repeat. */
  async call<I extends DescMessage, O extends DescMessage>(
    method: DescMethodUnary<I, O>,
    request: Init<I>,
    retries = new Retries(this.connection),
  ): Promise<Shape<O>> {
    request = this.#withSettings(method.input, request);
    const unproven = this.#unprovenOptions(request);
    if (unproven.length) await this.#refuseIfIgnored(unproven);
    return this.retrying(async () => {
      const began = performance.now();
      const { signal, timeoutMs, end } = this.#begin();
      try {
        const response = await this.connection.channel.transport.unary(method, signal, timeoutMs, undefined, request);
        this.connection.answered = true;
        return response.message;
      } catch (failure) {
        const error = this.#explain(failure, signal);
        retries.failedAfter(performance.now() - began, error);
        throw error;
      } finally {
        end();
      }
    }, retries);
  }

  /** For a request that is not safe to repeat. Only one that was refused unstarted is sent again. */
  callOnce<I extends DescMessage, O extends DescMessage>(
    method: DescMethodUnary<I, O>,
    request: Init<I>,
  ): Promise<Shape<O>> {
    return this.call(method, request, new Retries(this.connection, { patienceMs: 0 }));
  }

  async *pages<I extends DescMessage, O extends DescMessage>(
    method: DescMethodUnary<I, O>,
    request: Init<I>,
  ): AsyncGenerator<Shape<O>, void> {
    let pageToken = "";
    do {
      const page = await this.call(method, { pageSize: PAGE_SIZE, ...request, pageToken });
      yield page;
      pageToken = (page as Shape<O> & { nextPageToken: string }).nextPageToken;
    } while (pageToken);
  }

  /** What `itemsOf` finds in all the pages. */
  async list<I extends DescMessage, O extends DescMessage, T>(
    method: DescMethodUnary<I, O>,
    request: Init<I>,
    itemsOf: (page: Shape<O>) => T[],
  ): Promise<T[]> {
    const items: T[] = [];
    for await (const page of this.pages(method, request)) items.push(...itemsOf(page));
    return items;
  }

  /** Sends `request` again after a break. The reader keeps the position in it up to date. */
  async *stream<I extends DescMessage, O extends DescMessage>(
    method: DescMethodServerStreaming<I, O>,
    request: Init<I>,
    retries = new Retries(this.connection),
  ): AsyncGenerator<Shape<O>, void> {
    const unproven = this.#unprovenOptions(this.#withSettings(method.input, request));
    if (unproven.length) await this.#refuseIfIgnored(unproven);
    for (;;) {
      try {
        for await (const response of this.#exchange(method, only(this.#withSettings(method.input, request)))) {
          retries.progressed();
          yield response;
        }
        return;
      } catch (error) {
        await this.#pauseAfter(error, retries);
      }
    }
  }

  /**
   * One attempt. If the requests' generator throws, the upload ends without its commit, and that error is thrown.
   * The caller that `open` gets ends with the attempt, so a source that has stalled is not waited for after it.
   */
  async upload<I extends DescMessage, O extends DescMessage>(
    method: DescMethodClientStreaming<I, O>,
    open: (caller: Caller) => AsyncGenerator<Init<I>, void>,
  ): Promise<Shape<O>> {
    const ended = new AbortController();
    const caller = this.until(ended.signal);
    const requests = open(caller);
    const next = () => requests.next().catch((error) => ended.abort(error));
    async function* untilFailure() {
      for (let request; (request = await next()) && !request.done;) yield request.value;
    }
    try {
      let answer: Shape<O> | undefined;
      for await (answer of caller.#exchange(method, untilFailure()));
      if (!answer) throw new ConnectionFailedError("the upload ended without an answer");
      return answer;
    } finally {
      ended.abort();
      requests.return().catch(() => {});
    }
  }

  async retrying<T>(attempt: () => Promise<T>, retries = new Retries(this.connection)): Promise<T> {
    for (;;) {
      try {
        return await attempt();
      } catch (error) {
        await this.#pauseAfter(error, retries);
      }
    }
  }

  /** Gives the deadline and the signals to a wait that is no RPC. */
  async wait<T>(work: (signal: AbortSignal) => Promise<T>, doing: string): Promise<T> {
    const { signal, timeoutMs, end } = this.#begin();
    const expire = () => end(new DeadlineExceededError(`the deadline passed while ${doing}`));
    const timer = timeoutMs === undefined ? undefined : setTimeout(expire, timeoutMs);
    try {
      return await unlessAborted(work(signal), signal);
    } finally {
      clearTimeout(timer);
      end();
    }
  }

  /** For work that looks for itself, between its steps, whether the call has ended. */
  throwIfEnded(): void {
    this.#begin().end();
  }

  #withSettings<I extends DescMessage>(schema: I, request: Init<I>): Init<I> {
    return this.connection.noWake && "noWake" in schema.field ? { ...request, noWake: true } : request;
  }

  /** The options of `request` that the server has yet to show that it knows. */
  #unprovenOptions(request: object): string[] {
    return this.connection.knowsNewerOptions ? [] : newerOptions(request);
  }

  async #refuseIfIgnored(options: string[]): Promise<void> {
    if (isFirstRelease(await this.call(SandboxService.method.getServerInfo, {}))) {
      const server = `the server at ${this.connection.channel.address}`;
      throw new ServerOutdatedError(
        `${server} is older than this SDK, and would ignore ${options.join(" and ")}; upgrade it`,
      );
    }
    this.connection.knowsNewerOptions = true;
  }

  async #pauseAfter(error: unknown, retries: Retries): Promise<void> {
    const pause = retries.pauseAfter(error);
    await this.wait((signal) => sleep(pause, signal), `retrying: ${(error as SandkeeperError).message}`);
  }

  async *#exchange<I extends DescMessage, O extends DescMessage>(
    method: DescMethodStreaming<I, O>,
    requests: AsyncIterable<Init<I>>,
  ): AsyncGenerator<Shape<O>, void> {
    const { signal, timeoutMs, end } = this.#begin();
    let responses: AsyncIterator<Shape<O>> | undefined;
    try {
      const opening = this.connection.channel.transport.stream(method, signal, timeoutMs, undefined, requests);
      responses = (await unlessAborted(opening, signal)).message[Symbol.asyncIterator]();
      for (let response; !(response = await unlessAborted(responses.next(), signal)).done;) {
        this.connection.answered = true;
        yield response.value;
      }
    } catch (failure) {
      throw this.#explain(failure, signal);
    } finally {
      end();
      // Connect clears the timer of a deadline only when its reader reaches the end. The timer would delay an exit.
      if (responses && timeoutMs) drain(responses).catch(() => {});
    }
  }

  #begin(): { signal: AbortSignal; timeoutMs?: number; end: (reason?: Error) => void } {
    for (const signal of this.signals) signal.throwIfAborted();
    const left = Math.ceil(this.expiry - performance.now());
    if (left <= 0) throw new DeadlineExceededError("the deadline has passed");
    const attempt = this.connection.begin();
    return {
      signal: this.signals.length ? AbortSignal.any([attempt.signal, ...this.signals]) : attempt.signal,
      timeoutMs: left > LONGEST_TIMER_MS ? undefined : left,
      end: (reason) => attempt.abort(reason),
    };
  }

  #explain(failure: unknown, signal: AbortSignal): unknown {
    if (signal.aborted) return signal.reason;
    if (errorDetails(failure).reason) this.connection.answered = true;
    return translate(failure, this.connection.channel.address);
  }
}

/** For `catch`: errors of these kinds become `undefined`. */
export function ignoring(...kinds: (typeof SandkeeperError)[]): (error: unknown) => undefined {
  return (error) => {
    if (!kinds.some((kind) => error instanceof kind)) throw error;
  };
}

async function* only<T>(item: T): AsyncGenerator<T> {
  yield item;
}

async function drain(items: AsyncIterator<unknown>): Promise<void> {
  while (!(await items.next()).done);
}
