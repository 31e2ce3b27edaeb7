import type { MessageInitShape } from "@bufbuild/protobuf";

import { CodeFailedError } from "../errors/failures.js";
import { StdinClosedError } from "../errors/reasons.js";
import { SessionService, type StreamExecRequestSchema } from "../gen/sandkeeper/v1/session_service_pb.js";
import { type CaptureOptions, type CommandLine, type CommandOptions, commandSpec } from "../options.js";
import type { CellEnd, CellOutput, CellResult, CommandEnd, ExecResult, OutputPiece } from "../records.js";
import { type Caller, type CallOptions, CLEANUP, ignoring } from "../wire/caller.js";
import { cleanUp, wasGivenUp } from "../wire/cleanup.js";
import type { Data } from "../wire/data.js";
import { duration, int64, newId, text } from "../wire/encoding.js";
import { cellOutput, cellResult } from "./cells.js";
import { CommandHandle, type TerminalSize } from "./command.js";
import { Capture, checked, endOf, pieces, type Progress } from "./output.js";
import * as stdin from "./stdin.js";
import { OutputReader } from "./streams.js";
import type { Target } from "./target.js";

export interface ExecOptions extends CommandOptions, CaptureOptions {}

export interface StreamOptions extends CommandOptions {
  /** Run on a terminal of this size. */
  terminal?: TerminalSize;
}

export interface SpawnOptions extends StreamOptions {
  /** Keep the input open for `writeStdin`. */
  openStdin?: boolean;
  /** The command does not keep the sandbox awake. */
  daemon?: boolean;
  /** A daemon that is started again after each wake and in forks, until it is killed. */
  service?: boolean;
}

export interface CellOptions extends CallOptions {
  /** The cell is then interrupted. */
  timeoutMs?: number;
  commandId?: string;
}

type RunRequest = MessageInitShape<typeof StreamExecRequestSchema> & { commandId: string };

const rpc = SessionService.method;

/** Runs commands and cells in one session. A sandbox runs them in its default session. */
export class Runner {
  readonly #target: Target;
  readonly #sessionId: string;

  /** @internal */
  constructor(target: Target, sessionId: string) {
    this.#target = target;
    this.#sessionId = sessionId;
  }

  /**
   * Runs a command to its end. One that fails is a result, unless `check` is set. A script leaves its directory,
   * variables and functions for the next. If the call is aborted or passes its deadline, the command is killed.
   */
  async exec(command: CommandLine, { maxOutputBytes, check, ...options }: ExecOptions = {}): Promise<ExecResult> {
    const { caller, request, input } = this.#prepare(command, options);
    const progress = this.#run(caller, { ...request, acceptWhole: true }, input);
    return checked(await new Capture(maxOutputBytes).read(request.commandId, progress), check);
  }

  /** As `exec`, but yields the output as it comes. A slow reader slows the command, and one that leaves kills it. */
  stream(command: CommandLine, options: StreamOptions = {}): OutputReader<OutputPiece, CommandEnd> {
    const { terminal, ...others } = options;
    const { caller, request, input } = this.#prepare(command, others);
    return new OutputReader(caller, request.commandId, (caller) =>
      pieces(this.#run(caller, { ...request, terminal }, input)),
    );
  }

  /**
   * Starts a command in the background, and returns once it has taken any `stdin`. If the call is given up before
   * that, the command is killed, unless it has a `commandId` to find it by and needs no more input.
   */
  async spawn(command: CommandLine, options: SpawnOptions = {}): Promise<CommandHandle> {
    const { openStdin, terminal, daemon, service, ...others } = options;
    const { caller, request, input } = this.#prepare(command, others);
    if (service && input) throw new TypeError("a service's stdin is stored with it, so it must be short text or bytes");
    const start = { ...request, openStdin: openStdin || request.openStdin, terminal, daemon, service };
    const name = { sandboxId: this.#target.sandboxId, commandId: request.commandId };
    let started: CommandHandle | undefined;
    try {
      started = new CommandHandle(this.#target, (await this.#target.call(caller, rpc.startCommand, start)).command!);
      if (input) await stdin.write(caller, name, input, !(openStdin || terminal), 0n).catch(ignoring(StdinClosedError));
      return started;
    } catch (error) {
      if (!wasGivenUp(this.#target.connection, options, error)) await started?.kill(CLEANUP).catch(() => {});
      else if (input || !options.commandId) {
        await cleanUp(this.#target.connection, (caller) => caller.callOnce(rpc.killCommand, name));
      }
      throw error;
    }
  }

  /**
   * Runs a cell of Python, whose variables stay for the next. One that raises is a result, unless `check` is set.
   * The outputs have at most `maxOutputBytes`, which is 2,000,000 by default and at most.
   */
  async runCode(code: string, options: CellOptions & CaptureOptions = {}): Promise<CellResult> {
    const { maxOutputBytes, check, ...others } = options;
    const { caller, request } = this.#prepareCell(code, others);
    const limited = { ...request, maxOutputBytes: int64("maxOutputBytes", maxOutputBytes) };
    const result = cellResult(await this.#target.call(caller, rpc.runCode, limited));
    if (check && !result.ok) throw new CodeFailedError(result);
    return result;
  }

  /** As `runCode`, but yields each output as it comes, with no limit. Leaving early interrupts the cell. */
  streamCode(code: string, options: CellOptions = {}): OutputReader<CellOutput, CellEnd> {
    const target = this.#target;
    const { caller, request } = this.#prepareCell(code, options);
    return new OutputReader(caller, request.commandId, async function* (caller) {
      const resumable = { ...request, offset: 0n };
      let end;
      for await (const { message, nextOffset } of target.stream(caller, rpc.streamCode, resumable)) {
        if (message.case === "end") end = message.value;
        if (message.case !== "output") continue;
        resumable.offset = nextOffset;
        yield cellOutput(message.value);
      }
      return { ...endOf(end?.result), interpreterRestarted: Boolean(end?.interpreterRestarted) };
    });
  }

  #prepare(line: CommandLine, { stdin: data, commandId, ...options }: CommandOptions) {
    const { inline, streamed } = stdin.split(data);
    const [command, rest] = commandSpec(line, inline, options);
    const request = {
      sessionId: this.#sessionId,
      commandId: commandId || newId(),
      command,
      openStdin: Boolean(streamed),
    };
    return { caller: this.#target.caller(rest), request, input: streamed };
  }

  #prepareCell(code: string, { timeoutMs, commandId, ...rest }: CellOptions) {
    const cell = { code: text("code", code), timeout: duration("timeoutMs", timeoutMs) };
    return {
      caller: this.#target.caller(rest),
      request: { sessionId: this.#sessionId, commandId: commandId || newId(), ...cell },
    };
  }

  async *#run(caller: Caller, request: RunRequest, input?: Data): Progress {
    const resumable = { ...request, offset: 0n };
    const name = { sandboxId: this.#target.sandboxId, commandId: request.commandId };
    let feeder: stdin.Feeder | undefined;
    try {
      for await (const { message } of this.#target.stream(caller, rpc.streamExec, resumable)) {
        if (message.case === "started" && input) feeder ??= new stdin.Feeder(caller, name, input);
        if (message.case === "output") resumable.offset = message.value.nextOffset;
        if (message.case === "result") feeder?.throwIfFailed();
        if (message.case === "output" || message.case === "result") yield message.value;
        if (message.case !== "whole") continue;
        resumable.offset = message.value.output.at(-1)?.nextOffset ?? resumable.offset;
        yield* [...message.value.output, message.value.result!];
      }
    } finally {
      feeder?.abandon();
    }
  }
}
