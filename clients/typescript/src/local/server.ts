// A private server for scripts and tests.
import { spawn } from "node:child_process";
import type { Socket } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";

import { LocalServerError } from "../errors/codes.js";
import type { PrivateServer, ServerSettings } from "../platform/contract.js";
import { newId } from "../wire/encoding.js";

const READY = "Sandkeeper is listening on ";
// An HTTP port would let any user of the machine mount this user's files.
const RESERVED = ["listen", "http_listen", "data_dir", "database_url", "config"];
// These go in the server's environment, since any user can read its arguments.
const SECRET = ["egress_proxy", "encryption_key", "next_encryption_key"];
const QUOTED_CHARACTERS = 1000;
const START_MS = 120_000;
const STOP_MS = 150_000;

export async function startServer(settings: ServerSettings): Promise<PrivateServer> {
  const reserved = RESERVED.find((name) => name in settings);
  if (reserved) throw new TypeError(`a private server chooses its own ${reserved}; run sandkeeper-server to set it`);
  // The server makes the directory, so that it also removes it, even if this process is killed.
  const directory = join(tmpdir(), `sandkeeper-${newId()}`);
  const address = `unix:${directory}/socket`;
  // Inherited settings could name a shared database.
  const env = Object.fromEntries(Object.entries(process.env).filter(([name]) => !/^SANDKEEPER_/i.test(name)));
  const flags = ["--ephemeral"];
  // Only this user can call it, so it may mount whatever this user can reach.
  for (const [name, value] of Object.entries({
    host_mount_roots: "/",
    ...settings,
    listen: address,
    data_dir: directory,
  })) {
    if (SECRET.includes(name)) env[`SANDKEEPER_${name.toUpperCase()}`] = String(value);
    else flags.push(`--${name.replaceAll("_", "-")}=${value}`);
  }
  // It ends when its input does. A session of its own keeps Ctrl-C from killing it before the script has cleaned up.
  const server = spawn("sandkeeper-server", flags, { env, detached: true });
  let said = "";
  server.on("error", (error) => (said = `${error.message}; install the Python package sandkeeper, and put it on PATH`));
  createInterface(server.stderr).on("line", (line) => {
    said = `${said}\n${line}`.slice(-QUOTED_CHARACTERS);
    warnOfMissingLimit(line);
  });
  const exited = new Promise<void>((resolve) => server.on("exit", () => resolve()).on("error", () => resolve()));

  async function stop(): Promise<void> {
    const timer = setTimeout(() => server.kill("SIGKILL"), STOP_MS);
    server.kill();
    await exited;
    clearTimeout(timer);
  }

  const timer = setTimeout(stop, START_MS);
  const greeting = await new Promise<string>((resolve) => {
    createInterface(server.stdout).once("line", resolve);
    server.on("close", () => resolve(""));
  });
  clearTimeout(timer);
  if (!greeting.startsWith(READY)) {
    await stop();
    throw new LocalServerError(`the private server did not start: ${said.trim()}`);
  }
  // A script that forgets to close its client must still exit.
  for (const handle of [server, ...(server.stdio.slice(0, 3) as Socket[])]) handle.unref();
  return { address, stop };
}

/** Nobody else reads a private server's log. */
function warnOfMissingLimit(line: string): void {
  try {
    const entry = JSON.parse(line);
    if ("missing_limit" in entry) process.emitWarning(entry.message);
  } catch {
    // Not every line is an entry.
  }
}
