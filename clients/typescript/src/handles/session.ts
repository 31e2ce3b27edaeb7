import { SandboxNotFoundError, SessionNotFoundError } from "../errors/reasons.js";
import { type Session, SessionSchema, SessionService } from "../gen/sandkeeper/v1/session_service_pb.js";
import type { SessionInfo } from "../records.js";
import { type CallOptions, CLEANUP, ignoring } from "../wire/caller.js";
import { plain } from "../wire/decoding.js";
import { Runner } from "./runner.js";
import type { Target } from "./target.js";

/** A shell with a directory, variables and jobs of its own. `await using` deletes it. */
export class SessionHandle extends Runner implements AsyncDisposable {
  readonly id: string;
  readonly info: SessionInfo;
  readonly #target: Target;

  /** @internal */
  constructor(target: Target, record: Session) {
    super(target, record.sessionId);
    this.id = record.sessionId;
    this.info = plain(SessionSchema, record);
    this.#target = target;
  }

  /** Kills the session's commands and jobs, and ends its shell. Repeating it is no error. */
  async delete(options?: CallOptions): Promise<void> {
    await this.#target
      .caller(options)
      .call(SessionService.method.deleteSession, { sandboxId: this.#target.sandboxId, sessionId: this.id })
      .catch(ignoring(SessionNotFoundError, SandboxNotFoundError));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.delete(CLEANUP);
  }
}
