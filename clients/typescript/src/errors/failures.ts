// What the option `check` throws.
import type { CellResult, CommandEnd, ExecResult } from "../records.js";
import { SandkeeperError } from "./codes.js";

const QUOTED_CHARACTERS = 2000;

/** A command that was run with `check` did not exit with 0. */
export class CommandFailedError extends SandkeeperError {
  constructor(readonly result: ExecResult) {
    const said = (result.stderr || result.stdout).slice(-QUOTED_CHARACTERS).trim();
    super(`the command ${describe(result)}${said && `: ${printable(JSON.stringify(said))}`}`);
  }
}

/** A cell that was run with `check` did not run to its end. */
export class CodeFailedError extends SandkeeperError {
  constructor(readonly result: CellResult) {
    const traceback = result.outcome === "exited" && result.error?.traceback.slice(-QUOTED_CHARACTERS);
    super(traceback ? `the cell raised:\n${printable(traceback)}` : `the cell ${describe(result)}`);
  }
}

/** Escapes the control characters that a sandbox wrote, since an error is often printed to a terminal. */
function printable(text: string): string {
  return text.replace(/[^\P{Cc}\t\n]/gu, (control) => `\\x${control.charCodeAt(0).toString(16).padStart(2, "0")}`);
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
    failed_to_start: `did not start: ${printable(end.startError)}`,
  };
  return phrases[end.outcome] ?? "ended";
}
