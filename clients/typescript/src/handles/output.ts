// From the messages that carry a command's output to `OutputPiece` and `ExecResult`.
import { CommandFailedError } from "../errors/failures.js";
import { InternalError } from "../errors/reasons.js";
import {
  type CapturedOutput,
  type CommandResult,
  CommandResultSchema,
  type OutputChunk,
} from "../gen/sandkeeper/v1/command_pb.js";
import type { RunOnceResponse } from "../gen/sandkeeper/v1/sandbox_service_pb.js";
import { OutputStream } from "../gen/sandkeeper/v1/stream_pb.js";
import type { CommandEnd, ExecResult, OutputPiece } from "../records.js";
import { asBytes, utf8Decoder } from "../wire/data.js";
import { plain } from "../wire/decoding.js";
import { byteCount, type Size } from "../wire/encoding.js";

/** A command's stream without its keep-alives. */
export type Progress = AsyncIterable<OutputChunk | CommandResult>;

const DEFAULT_MAX_OUTPUT_BYTES = 64 * 1024 * 1024;
const MAX_RUNS = 1_000_000;

export function endOf(result: CommandResult | undefined): CommandEnd {
  if (!result) throw new InternalError("the command's stream ended without a result");
  return { ...plain(CommandResultSchema, result), ok: result.exitCode === 0 };
}

export function checked(result: ExecResult, check: boolean | undefined): ExecResult {
  if (check && !result.ok) throw new CommandFailedError(result);
  return result;
}

export async function* pieces(progress: Progress): AsyncGenerator<OutputPiece, CommandEnd> {
  const decoders = { stdout: utf8Decoder(), stderr: utf8Decoder() };
  let result;
  for await (const message of progress) {
    if ("outcome" in message) {
      result = message;
      continue;
    }
    const { data, nextOffset } = message;
    const stream = message.stream === OutputStream.STDERR ? "stderr" : "stdout";
    yield { stream, data, text: decoders[stream].decode(data, { stream: true }), nextOffset: Number(nextOffset) };
  }
  return endOf(result);
}

export function captured({ commandId, result, stdout, stderr, order }: RunOnceResponse): ExecResult {
  const bytesOf = (output?: CapturedOutput) =>
    output?.data.length ? output.data : asBytes("text", output?.text ?? "");
  return {
    ...endOf(result),
    ...outputs(
      bytesOf(stdout),
      bytesOf(stderr),
      order.map((run) => signed(run.stream, Number(run.sizeBytes))),
    ),
    commandId,
    truncated: Boolean(stdout?.truncated || stderr?.truncated),
  };
}

/** Keeps the end of each output, so that a runaway command cannot fill the caller's memory. */
export class Capture {
  readonly #stdout: Tail;
  readonly #stderr: Tail;
  /** The sizes of the last stretches of output, oldest first. Those of stderr are negative. */
  readonly #runs: number[] = [];

  constructor(maxOutputBytes: Size = DEFAULT_MAX_OUTPUT_BYTES) {
    const limit = byteCount("maxOutputBytes", maxOutputBytes);
    if (limit < 1) throw new RangeError("maxOutputBytes must be at least 1");
    [this.#stdout, this.#stderr] = [new Tail(limit), new Tail(limit)];
  }

  async read(commandId: string, progress: Progress): Promise<ExecResult> {
    let result;
    for await (const message of progress) {
      if ("outcome" in message) result = message;
      else this.#add(message);
    }
    return {
      ...endOf(result),
      ...outputs(this.#stdout.bytes(), this.#stderr.bytes(), this.#runs),
      commandId,
      truncated: this.#stdout.truncated || this.#stderr.truncated,
    };
  }

  #add({ stream, data }: OutputChunk): void {
    (stream === OutputStream.STDERR ? this.#stderr : this.#stdout).add(data);
    const run = signed(stream, data.length);
    const continues = Math.sign(this.#runs.at(-1) ?? NaN) === Math.sign(run);
    this.#runs.push(continues ? this.#runs.pop()! + run : run);
    if (this.#runs.length > 2 * MAX_RUNS) this.#runs.splice(0, MAX_RUNS);
  }
}

/** The last `limit` bytes, in a buffer of at most about twice that. */
class Tail {
  #buffer = new Uint8Array();
  #end = 0;
  #total = 0;

  constructor(private readonly limit: number) {}

  get truncated(): boolean {
    return this.#total > this.limit;
  }

  add(data: Uint8Array): void {
    if (this.#end + data.length > this.#buffer.length) {
      const kept = this.#kept();
      this.#buffer = new Uint8Array(2 * kept.length + data.length);
      this.#buffer.set(kept);
      this.#end = kept.length;
    }
    this.#buffer.set(data, this.#end);
    this.#end += data.length;
    this.#total += data.length;
  }

  bytes(): Uint8Array {
    return this.#kept().slice();
  }

  #kept(): Uint8Array {
    return this.#buffer.subarray(Math.max(this.#end - this.limit, 0), this.#end);
  }
}

function signed(stream: OutputStream, size: number): number {
  return stream === OutputStream.STDERR ? -size : size;
}

function outputs(stdoutBytes: Uint8Array, stderrBytes: Uint8Array, runs: number[]) {
  const [stdout, stderr] = [utf8Decoder().decode(stdoutBytes), utf8Decoder().decode(stderrBytes)];
  const output = stdout && stderr ? interleave([stdoutBytes, stderrBytes], runs) : stdout || stderr;
  return { stdout, stderr, output, stdoutBytes, stderrBytes };
}

/** Runs count from the outputs' ends. What comes before the known ones has no order, and stdout goes first. */
function interleave(streams: Uint8Array[], runs: number[]): string {
  const ends = streams.map((bytes) => bytes.length);
  const decoders = streams.map(utf8Decoder);
  const stretches = [ends[0], -ends[1], ...runs].reverse().map((run) => {
    const stream = Number(run < 0);
    const end = ends[stream];
    ends[stream] = Math.max(end - Math.abs(run), 0);
    return { decoder: decoders[stream], bytes: streams[stream].subarray(ends[stream], end) };
  });
  const texts = stretches.reverse().map(({ decoder, bytes }) => decoder.decode(bytes, { stream: true }));
  return texts.join("") + decoders.map((decoder) => decoder.decode()).join("");
}
