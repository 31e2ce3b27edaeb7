import { ConnectionFailedError, type SandkeeperError } from "../errors/codes.js";
import {
  LinkLostError,
  OverloadedError,
  ProviderUnavailableError,
  RateLimitedError,
  ShuttingDownError,
  StoreUnavailableError,
} from "../errors/reasons.js";
import type { Connection } from "./connection.js";

// A call that is refused for room or for its rate is in effect queued, so it gets the server's default deadline.
const ROOM_PATIENCE_MS = 900_000;
const SURELY_CONNECTED_MS = 30_000;
const PASSING = [
  ConnectionFailedError,
  LinkLostError,
  ProviderUnavailableError,
  ShuttingDownError,
  StoreUnavailableError,
];

/** The back-off of one call. Its time for retries starts again whenever the call makes progress. */
export class Retries {
  /** Whether the request may have taken effect before the latest error. */
  mayHaveArrived = false;
  readonly #connection: Connection;
  readonly #patienceMs: number;
  readonly #waitsForRoom: boolean;
  #failingSince?: number;
  #refusedSince?: number;

  constructor(connection: Connection, { patienceMs = connection.retryForMs, waitsForRoom = true } = {}) {
    this.#connection = connection;
    this.#patienceMs = patienceMs;
    this.#waitsForRoom = waitsForRoom;
  }

  progressed(): void {
    this.mayHaveArrived = true;
    this.#failingSince = this.#refusedSince = undefined;
  }

  /** A unary call shows no progress. But a long attempt had reached the server, and its end is a new outage. */
  failedAfter(attemptMs: number, error: unknown): void {
    const broke = error instanceof ConnectionFailedError || error instanceof ShuttingDownError;
    if (broke && attemptMs > SURELY_CONNECTED_MS && !neverConnected(error)) this.progressed();
  }

  /** The milliseconds until the next attempt. If there is to be none, it throws `error`. */
  pauseAfter(error: unknown): number {
    if (error instanceof OverloadedError && this.#waitsForRoom) return this.#pauseForRoom(error);
    if (error instanceof RateLimitedError) return Math.max(this.#pauseForRoom(error), error.retryDelayMs ?? 0);
    if (PASSING.some((kind) => error instanceof kind)) return this.#pauseForRecovery(error as SandkeeperError);
    throw error;
  }

  /** The jitter is wide, because callers that were refused together would be refused together again. */
  #pauseForRoom(error: SandkeeperError): number {
    const now = performance.now();
    const refusedFor = now - (this.#refusedSince ??= now);
    this.#failingSince = undefined;
    if (!this.#connection.retryForMs || refusedFor >= ROOM_PATIENCE_MS) throw error;
    return Math.min((error.retryDelayMs || 250) + refusedFor / 4, 4000) * (0.25 + Math.random());
  }

  #pauseForRecovery(error: SandkeeperError): number {
    const now = performance.now();
    const failingFor = now - (this.#failingSince ??= now);
    if (!this.#connection.answered || failingFor >= this.#patienceMs) throw error;
    this.mayHaveArrived = true;
    return error.retryDelayMs || Math.min(50 + failingFor / 2, 2000) * (0.5 + Math.random() / 2);
  }
}

/** Node's HTTP/2 waits for as long as the system does to connect, which can be minutes. */
function neverConnected(error: unknown): boolean {
  if (!(error instanceof Error)) return false;
  return ("syscall" in error && error.syscall === "connect") || neverConnected(error.cause);
}
