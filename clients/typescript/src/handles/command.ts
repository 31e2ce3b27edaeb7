import { DeadlineExceededError, OffsetOutOfRangeError } from "../errors/reasons.js";
import { type Command, CommandSchema } from "../gen/sandkeeper/v1/command_pb.js";
import { SessionService } from "../gen/sandkeeper/v1/session_service_pb.js";
import type { CaptureOptions } from "../options.js";
import type { CommandEnd, CommandInfo, ExecResult, OutputPiece } from "../records.js";
import { type Caller, type CallOptions, ignoring } from "../wire/caller.js";
import { acceptData, type Data } from "../wire/data.js";
import { plain } from "../wire/decoding.js";
import { int64, milliseconds, type Size } from "../wire/encoding.js";
import { Capture, checked, pieces, type Progress } from "./output.js";
import * as stdin from "./stdin.js";
import { OutputReader } from "./streams.js";
import type { Target } from "./target.js";

export interface TerminalSize {
  rows: number;
  columns: number;
}

const rpc = SessionService.method;
const LAST_LOOK_MS = 2000;

/** A command in a sandbox. It goes on without this handle, and `getCommand` gives another. */
export class CommandHandle {
  readonly id: string;
  /** As of the last call that returned it; see `refresh`. */
  info: CommandInfo;
  readonly #target: Target;
  readonly #name: stdin.CommandName;

  /** @internal */
  constructor(target: Target, record: Command) {
    this.id = record.commandId;
    this.info = plain(CommandSchema, record);
    this.#target = target;
    this.#name = { sandboxId: target.sandboxId, commandId: this.id };
  }

  async refresh(options?: CallOptions): Promise<CommandInfo> {
    return this.#refresh(this.#target.caller(options));
  }

  /**
   * Waits for the end, and returns the output that the sandbox still has. Giving up kills nothing.
   * If the command still runs after `timeoutMs`, it throws `DeadlineExceededError`.
   */
  async wait(options: CaptureOptions & CallOptions & { timeoutMs?: number } = {}): Promise<ExecResult> {
    const { timeoutMs, maxOutputBytes, check, ...rest } = options;
    const caller = this.#target.caller(rest);
    if (timeoutMs !== undefined) {
      const impatient = caller.within(milliseconds("timeoutMs", timeoutMs));
      const result = await this.#collect(impatient, maxOutputBytes).catch(ignoring(DeadlineExceededError));
      if (result) return checked(result, check);
      // A short timeout can pass before the result of a command that has ended arrives.
      if (!(await this.#refresh(caller.within(LAST_LOOK_MS))).result) {
        throw new DeadlineExceededError(`the command ${this.id} is still running after ${timeoutMs} ms`);
      }
    }
    return checked(await this.#collect(caller, maxOutputBytes), check);
  }

  /**
   * Replays the output from `offset`, then follows it. It never slows the command: a reader that falls behind what
   * the sandbox keeps gets `OffsetOutOfRangeError`, whose `metadata.offset` is where to go on.
   */
  stream({ offset, ...rest }: CallOptions & { offset?: number } = {}): OutputReader<OutputPiece, CommandEnd> {
    const start = int64("offset", offset);
    return new OutputReader(this.#target.caller(rest), this.id, (caller) => pieces(this.#follow(caller, start)));
  }

  /** Waits while the command is not reading. It needs `openStdin` or a terminal, and one writer at a time. */
  async writeStdin(data: Data, { close = false, ...rest }: CallOptions & { close?: boolean } = {}): Promise<void> {
    acceptData("data", data);
    await stdin.write(this.#target.caller(rest), this.#name, data, close);
  }

  async resize({ rows, columns, ...rest }: TerminalSize & CallOptions): Promise<void> {
    await this.#target.caller(rest).call(rpc.resizeTerminal, { ...this.#name, rows, columns });
  }

  /** Ends the command and its descendants, or only sends them the Linux signal `signalNumber`. */
  async kill({ signalNumber, ...rest }: CallOptions & { signalNumber?: number } = {}): Promise<CommandInfo> {
    // To the server, 0 is no signal, and so a kill. To Node and to shells, it only asks whether the process lives.
    if (signalNumber === 0) throw new RangeError("signalNumber must not be 0; refresh() says whether the command runs");
    const [caller, request] = [this.#target.caller(rest), { ...this.#name, signal: signalNumber }];
    const { command } = await (signalNumber
      ? caller.callOnce(rpc.killCommand, request)
      : caller.call(rpc.killCommand, request));
    return (this.info = plain(CommandSchema, command));
  }

  async #refresh(caller: Caller): Promise<CommandInfo> {
    return (this.info = plain(CommandSchema, (await caller.call(rpc.getCommand, this.#name)).command));
  }

  async #collect(caller: Caller, maxOutputBytes: Size | undefined): Promise<ExecResult> {
    for (let offset = 0n; ;) {
      try {
        const result = await new Capture(maxOutputBytes).read(this.id, this.#follow(caller, offset));
        return { ...result, truncated: result.truncated || offset > 0n };
      } catch (error) {
        if (!(error instanceof OffsetOutOfRangeError)) throw error;
        offset = BigInt(error.metadata.offset);
      }
    }
  }

  async *#follow(caller: Caller, offset: bigint): Progress {
    const request = { ...this.#name, offset };
    for await (const { message } of caller.stream(rpc.streamCommand, request)) {
      if (message.case === "output") request.offset = message.value.nextOffset;
      if (message.case === "output" || message.case === "result") yield message.value;
    }
  }
}
