import { UidChangedError } from "../errors/reasons.js";
import { type Sandbox, SandboxSchema, SnapshotSchema } from "../gen/sandkeeper/v1/sandbox_pb.js";
import * as pb from "../gen/sandkeeper/v1/sandbox_service_pb.js";
import { SessionService } from "../gen/sandkeeper/v1/session_service_pb.js";
import { type Labels, type SandboxChanges, updateRequest } from "../options.js";
import type { Health, LogLine, SandboxInfo, SnapshotInfo, Usage } from "../records.js";
import { type Caller, type CallOptions, CLEANUP, ignoring } from "../wire/caller.js";
import { cleanUp, wasGivenUp } from "../wire/cleanup.js";
import type { Connection } from "../wire/connection.js";
import { plain } from "../wire/decoding.js";
import { duration, flag, hex, milliseconds, newId, textMap } from "../wire/encoding.js";
import { CommandHandle } from "./command.js";
import { Files } from "./files.js";
import { lastLines, streamLines } from "./logs.js";
import { Runner } from "./runner.js";
import { SessionHandle } from "./session.js";
import { Stream } from "./streams.js";
import { Target } from "./target.js";

export interface SessionOptions extends CallOptions {
  sessionId?: string;
  cwd?: string;
  env?: Record<string, string>;
  user?: string;
}

export interface PortOptions extends CallOptions {
  /** Wait until a GET of this path has a status below 400. */
  httpPath?: string;
  /** If this command ends first, `CommandExitedError` has the end of its output. */
  commandId?: string;
  /** 60 s by default. `DeadlineExceededError` then says how the last attempt failed. */
  timeoutMs?: number;
}

export interface LogOptions extends CallOptions {
  /** Begin with this many of the last lines: 100 by default, and `Infinity` for all. */
  tail?: number;
  /** Begin after the line that had this cursor instead. */
  cursor?: string;
  /** Go on with new lines until a destroy, which is the default. */
  follow?: boolean;
}

const rpc = pb.SandboxService.method;
const sessionRpc = SessionService.method;
const MAX_FORKS = 256;

/** An isolated Linux environment. Commands and file access wake it if it has stopped. `await using` destroys it. */
export class SandboxHandle extends Runner implements AsyncDisposable {
  readonly id: string;
  readonly files: Files;
  /** As of the last call that returned it; see `refresh`. */
  info: SandboxInfo;
  readonly #target: Target;
  /** Names this very sandbox, and never a later one with its id. */
  readonly #exactly: { sandboxId: string; ifUid: string };

  /** @internal */
  constructor(connection: Connection, record: Sandbox) {
    const target = new Target(connection, record.sandboxId);
    super(target, "");
    this.#target = target;
    this.#exactly = { sandboxId: record.sandboxId, ifUid: record.uid };
    this.id = record.sandboxId;
    this.files = new Files(target);
    this.info = this.#observe({ sandbox: record });
  }

  /** Reads the sandbox's state, without waking it. */
  async refresh(options?: CallOptions): Promise<SandboxInfo> {
    return this.#observe(await this.#target.caller(options).call(rpc.getSandbox, { sandboxId: this.id }));
  }

  /** Replaces the settings that are given, whether or not the sandbox runs. `null` clears one. */
  async update(changes: SandboxChanges): Promise<SandboxInfo> {
    const [request, rest] = updateRequest(changes);
    return this.#observe(await this.#target.caller(rest).call(rpc.updateSandbox, { ...request, ...this.#exactly }));
  }

  /** Wakes the sandbox. If its latest files are lost, `allowRollback` accepts older ones. */
  async start(options: CallOptions & { wait?: boolean; allowRollback?: boolean } = {}): Promise<SandboxInfo> {
    const { wait = true, allowRollback, ...rest } = options;
    const request = { sandboxId: this.id, noWait: !wait, allowRollback: flag("allowRollback", allowRollback) };
    return this.#observe(await this.#target.caller(rest).call(rpc.startSandbox, request));
  }

  /** Ends the sandbox's processes, and keeps its files and the state of its shells. */
  async stop({ gracePeriodMs, ...rest }: CallOptions & { gracePeriodMs?: number } = {}): Promise<SandboxInfo> {
    const request = { ...this.#exactly, gracePeriod: duration("gracePeriodMs", gracePeriodMs) };
    return this.#observe(await this.#target.caller(rest).call(rpc.stopSandbox, request));
  }

  /** Removes the sandbox and its files, but never a later one with the same id. It may be repeated. */
  async destroy(options?: CallOptions): Promise<void> {
    await this.#target.caller(options).call(rpc.destroySandbox, this.#exactly).catch(ignoring(UidChangedError));
    this.#target.connection.openBlocks.delete(this.#exactly.ifUid);
  }

  /** It works even if another task has closed the client. */
  async [Symbol.asyncDispose](): Promise<void> {
    const { connection } = this.#target;
    try {
      await this.destroy(CLEANUP);
    } catch (error) {
      if (!connection.closed) throw error;
      await cleanUp(connection, (caller) => caller.callOnce(rpc.destroySandbox, this.#exactly));
    }
  }

  async checkHealth(options?: CallOptions): Promise<Health> {
    const response = await this.#target.caller(options).call(rpc.checkSandboxHealth, { sandboxId: this.id });
    return plain(pb.CheckSandboxHealthResponseSchema, response);
  }

  async usage(options?: CallOptions): Promise<Usage> {
    const response = await this.#target.caller(options).call(rpc.getSandboxUsage, { sandboxId: this.id });
    return plain(pb.GetSandboxUsageResponseSchema, response);
  }

  /** Saves the files without stopping the sandbox. `restore` and the option `snapshotId` take the result's id. */
  async createSnapshot(options: CallOptions & { snapshotId?: string; labels?: Labels } = {}): Promise<SnapshotInfo> {
    const { snapshotId, labels, ...rest } = options;
    const request = { sandboxId: this.id, snapshotId: snapshotId || newId(), labels: textMap("labels", labels) };
    return plain(SnapshotSchema, (await this.#target.caller(rest).call(rpc.createSnapshot, request)).snapshot);
  }

  /**
   * Running copies, with this sandbox's spec, secrets, files, shell state and services: all or none. They last
   * until they are destroyed. The same `forkId` finds them again.
   */
  async fork(count = 1, options: CallOptions & { forkId?: string; labels?: Labels } = {}): Promise<SandboxHandle[]> {
    const { forkId, labels, ...rest } = options;
    if (!Number.isInteger(count) || count < 1)
      throw new RangeError(`count must be a whole number from 1, not ${count}`);
    const request = { sandboxId: this.id, count, forkId: forkId || newId(), labels: textMap("labels", labels) };
    const { connection } = this.#target;
    const caller = this.#target.caller(rest);
    try {
      const { sandboxes } = await caller.call(rpc.forkSandbox, request);
      return sandboxes.map((record) => new SandboxHandle(connection, record));
    } catch (error) {
      if (!forkId && wasGivenUp(connection, rest, error)) {
        await cleanUp(connection, (caller) => destroyCopies(caller, request));
      }
      throw error;
    }
  }

  /** Ends the processes, and puts back a snapshot's files and shell state. The id and URLs stay. */
  async restore(snapshot: string | SnapshotInfo, options?: CallOptions): Promise<SandboxInfo> {
    const snapshotId = typeof snapshot === "string" ? snapshot : snapshot.snapshotId;
    const request = { ...this.#exactly, snapshotId, restoreId: newId() };
    return this.#observe(await this.#target.caller(options).call(rpc.restoreSandbox, request));
  }

  /** Returns an unguessable URL for HTTP and WebSockets. Whoever knows it can use the port. */
  async exposePort(port: number, options?: CallOptions): Promise<string> {
    return (await this.#target.caller(options).call(rpc.exposePort, { sandboxId: this.id, port })).url;
  }

  async unexposePort(port: number, options?: CallOptions): Promise<void> {
    await this.#target.caller(options).call(rpc.unexposePort, { sandboxId: this.id, port });
  }

  /** Resolves once the port accepts a connection. */
  async waitForPort(
    port: number,
    { httpPath, commandId, timeoutMs = 60_000, ...rest }: PortOptions = {},
  ): Promise<void> {
    const caller = this.#target.caller(rest).within(milliseconds("timeoutMs", timeoutMs));
    await caller.call(rpc.waitForPort, { sandboxId: this.id, port, httpPath, commandId });
  }

  /** The last lines of the sandbox's log, oldest first. */
  async logs({ tail = 100, ...rest }: CallOptions & { tail?: number } = {}): Promise<LogLine[]> {
    return lastLines(this.#target.caller(rest), this.id, tail);
  }

  streamLogs({ tail = 100, cursor, follow = true, ...rest }: LogOptions = {}): Stream<LogLine> {
    return new Stream(this.#target.caller(rest), (caller) => streamLines(caller, this.id, { tail, cursor, follow }));
  }

  async createSession({ sessionId, cwd, env, user, ...rest }: SessionOptions = {}): Promise<SessionHandle> {
    const request = { sandboxId: this.id, sessionId: sessionId || newId(), cwd, env: textMap("env", env), user };
    return new SessionHandle(
      this.#target,
      (await this.#target.caller(rest).call(sessionRpc.createSession, request)).session!,
    );
  }

  async getSession(sessionId: string, options?: CallOptions): Promise<SessionHandle> {
    const { session } = await this.#target
      .caller(options)
      .call(sessionRpc.getSession, { sandboxId: this.id, sessionId });
    return new SessionHandle(this.#target, session!);
  }

  async listSessions(options?: CallOptions): Promise<SessionHandle[]> {
    const records = await this.#target
      .caller(options)
      .list(sessionRpc.listSessions, { sandboxId: this.id }, (page) => page.sessions);
    return records.map((record) => new SessionHandle(this.#target, record));
  }

  async getCommand(commandId: string, options?: CallOptions): Promise<CommandHandle> {
    const { command } = await this.#target
      .caller(options)
      .call(sessionRpc.getCommand, { sandboxId: this.id, commandId });
    return new CommandHandle(this.#target, command!);
  }

  /** The commands that the sandbox remembers, oldest first. */
  async listCommands({ sessionId, ...rest }: CallOptions & { sessionId?: string } = {}): Promise<CommandHandle[]> {
    const request = { sandboxId: this.id, sessionId };
    const records = await this.#target.caller(rest).list(sessionRpc.listCommands, request, (page) => page.commands);
    return records.map((record) => new CommandHandle(this.#target, record));
  }

  #observe({ sandbox }: { sandbox?: Sandbox }): SandboxInfo {
    this.#target.observe(sandbox!);
    return (this.info = plain(SandboxSchema, sandbox));
  }
}

/** The copies' ids follow from the fork's, as docs/forks.md says. */
async function destroyCopies(caller: Caller, { forkId, count }: { forkId: string; count: number }): Promise<void> {
  const digest = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(JSON.stringify([forkId])));
  const name = hex(new Uint8Array(digest, 0, 10));
  const ids = Array.from({ length: Math.min(count, MAX_FORKS) }, (_, number) => `fork-${name}-${number}`);
  await Promise.allSettled(ids.map((sandboxId) => caller.callOnce(rpc.destroySandbox, { sandboxId })));
}
