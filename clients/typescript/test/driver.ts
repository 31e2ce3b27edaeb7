// The driver for the table of retry scenarios; tests/integration/sdks/drivers.py has the contract.
import { appendFileSync, createReadStream, readFileSync } from "node:fs";
import { createInterface } from "node:readline";

import {
  Client,
  type CommandEnd,
  ConnectionFailedError,
  errorDetails,
  type ExecResult,
  type OutputPiece,
  type OutputReader,
} from "sandkeeper";

type Fields =
  | "id"
  | "address"
  | "sandbox_id"
  | "output"
  | "op"
  | "script"
  | "source"
  | "command_id"
  | "code"
  | "until"
  | "path"
  | "target";
type Job = Record<Fields, string> & { retry_for?: number; deadline?: number };

async function perform(job: Job): Promise<CommandEnd | void> {
  const where = process.argv[2] === "fetch" ? { httpUrl: `http://${job.address}` } : { address: job.address };
  await using client = new Client({ ...where, retryForMs: job.retry_for && job.retry_for * 1000 });
  const box = await client.getSandbox(job.sandbox_id);
  const call = { deadline: job.deadline ? new Date(Date.now() + job.deadline * 1000) : undefined };
  const write = (data: string | Uint8Array) => appendFileSync(job.output, data);

  function collected(result: ExecResult) {
    write(result.stdoutBytes);
    return result;
  }

  async function followed(output: OutputReader<OutputPiece, CommandEnd>) {
    for await (const piece of output) if (piece.stream === "stdout") write(piece.data);
    return output.result;
  }

  switch (job.op) {
    case "exec":
      return collected(
        await box.exec(job.script, { ...call, stdin: job.source ? createReadStream(job.source) : undefined }),
      );
    case "stream":
      return await followed(box.stream(job.script, call));
    case "spawn":
      return collected(await (await box.spawn(job.script, call)).wait(call));
    case "follow":
      return await followed((await box.getCommand(job.command_id, call)).stream(call));
    case "run_code": {
      const result = await box.runCode(job.code, call);
      write(result.stdout);
      return result;
    }
    case "stream_code": {
      const outputs = box.streamCode(job.code, call);
      for await (const output of outputs) if (output.kind === "stdout") write(output.text);
      return outputs.result;
    }
    case "logs":
      for await (const { line } of box.streamLogs({ ...call, tail: Infinity })) {
        write(`${line}\n`);
        if (line === job.until) break;
      }
      break;
    case "events":
      for await (const event of await client.streamEvents({ ...call, sandboxId: box.id, fromBeginning: true })) {
        write(`${event.eventId}\n`);
        if (event.eventType === job.until) break;
      }
      break;
    case "watch": {
      const changes = await box.files.watch(job.path, call);
      write("ready\n");
      for await (const { kind } of changes) {
        write(`${kind}\n`);
        if (kind === "overflow") break;
      }
      break;
    }
    case "read":
      write(await box.files.readBytes(job.path, call));
      break;
    case "read_stream":
      for await (const piece of box.files.stream(job.path, call)) write(piece);
      break;
    case "download":
      await box.files.download(job.path, job.target, call);
      break;
    case "write":
      await box.files.write(job.path, readFileSync(job.source), call);
      break;
    case "write_stream":
      await box.files.write(job.path, createReadStream(job.source), call);
      break;
    case "upload":
      await box.files.upload(job.source, job.path, call);
      break;
    case "move":
      await box.files.move(job.path, job.target, call);
      break;
    default:
      throw new Error(`no such op: ${job.op}`);
  }
}

for await (const line of createInterface(process.stdin)) {
  const job: Job = JSON.parse(line);
  void perform(job)
    .then(
      (end) => ({ outcome: end?.outcome, exit_code: end?.exitCode }),
      (error) => ({
        error:
          error instanceof ConnectionFailedError ? "CONNECTION_FAILED" : errorDetails(error).reason || String(error),
      }),
    )
    .then((answer) => console.log(JSON.stringify({ id: job.id, ...answer })));
}
