// What the option `check` throws.
import type { CellResult, CommandEnd, ExecResult } from "../records.js";
import { SandkeeperError } from "./codes.js";

const QUOTED_CHARACTERS = 2000;

/** A command that was run with `check` did not exit with 0. */
export class CommandFailedError extends SandkeeperError {
  constructor(readonly result: ExecResult) {
    const said = (result.stderr || result.stdout).slice(-QUOTED_CHARACTERS).trim();
    super(`the command ${describe(result)}${said && `: ${JSON.stringify(said)}`}`);
  }
}

/** A cell that was run with `check` did not run to its end. */
export class CodeFailedError extends SandkeeperError {
  constructor(readonly result: CellResult) {
    const traceback = result.outcome === "exited" && result.error?.traceback.slice(-QUOTED_CHARACTERS);
    super(traceback ? `the cell raised:\n${traceback}` : `the cell ${describe(result)}`);
  }
}

/** Completes the sentence "The command ...". */
function describe(end: CommandEnd): string {
  const phrases = {
    exited: `exited with code ${end.exitCode}`,
    signaled: `was ended by signal ${end.signal}`,
    timed_out: `timed out after ${(end.durationMs / 1000).toFixed(1)} s`,
    cancelled: "was cancelled",
    out_of_memory: "ran out of memory",
    lost: "was lost when its sandbox crashed",
    failed_to_start: `did not start: ${end.startError}`,
  };
  return phrases[end.outcome] ?? "ended";
}
