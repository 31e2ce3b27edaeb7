// The options that several methods share, and the messages that they become. Each function here returns what it
// made together with the options that it did not take, which `Caller.of` checks.
import type { MessageInitShape as Init } from "@bufbuild/protobuf";
import { base64Encode } from "@bufbuild/protobuf/wire";
import { timestampFromDate } from "@bufbuild/protobuf/wkt";

import { platform } from "#platform";

import type { CommandSpecSchema } from "./gen/sandkeeper/v1/command_pb.js";
import * as pb from "./gen/sandkeeper/v1/sandbox_pb.js";
import type { UpdateSandboxRequestSchema } from "./gen/sandkeeper/v1/sandbox_service_pb.js";
import type { CallOptions } from "./wire/caller.js";
import type { Data } from "./wire/data.js";
import type { Word } from "./wire/decoding.js";
import {
  duration,
  enumNumber,
  flag,
  int64,
  milliseconds,
  refuseUnknown,
  type Size,
  text,
  textMap,
  texts,
} from "./wire/encoding.js";

/** A string is a script for the session's bash. An array is a program and its arguments, run with no shell. */
export type CommandLine = string | readonly string[];

export type Labels = Record<string, string>;

/** Where a sandbox runs, and within what limits. One that cannot be enforced is refused. */
export interface PlacementOptions {
  provider?: string;
  cpus?: number;
  memoryBytes?: Size;
  maxProcesses?: number;
  diskBytes?: Size;
  gpu?: string;
  /** "none" by default, but "public" for a build. */
  network?: Word<typeof pb.NetworkMode>;
  /** Such as `*.github.com`, `pypi.org:443` or `10.2.0.0/16`. Giving any implies the network "allowlist". */
  allowedHosts?: readonly string[];
}

/** What a sandbox should be. What is left out is the server's default. */
export interface SpecOptions extends PlacementOptions {
  image?: string;
  /** Begin with this snapshot's files. */
  snapshotId?: string;
  env?: Record<string, string>;
  /** As `env`, but encrypted at rest and never returned or logged. */
  secretEnv?: Record<string, string>;
  user?: string;
  /** The default user may become root. */
  sudo?: boolean;
  workdir?: string;
  /** Runs at every start; the sandbox stops when it ends. A string is given to `sh -c`. */
  mainCommand?: CommandLine;
  /** Exposed from the beginning, as `info.baseUrl`. */
  port?: number;
  healthCheck?: HealthCheckOptions;
  restartPolicy?: Word<typeof pb.RestartPolicy>;
  /** Headers that the server adds to HTTPS requests, so that their values never enter the sandbox. */
  credentials?: readonly CredentialOptions[];
  /** Zero is never. */
  idleTimeoutMs?: number;
  idleAction?: Word<typeof pb.IdleAction>;
  /** Destroy the sandbox this long after its creation. */
  ttlMs?: number;
  /** Text is `SOURCE:PATH[:ro]`. A SOURCE with a slash, or that begins with `.` or `~`, is a directory. */
  mounts?: readonly (MountOptions | string)[];
}

/** Set exactly one of `httpPath` (on the sandbox's `port`), `tcpPort` and `command`. */
export interface HealthCheckOptions {
  httpPath?: string;
  tcpPort?: number;
  command?: readonly string[];
  intervalMs?: number;
  timeoutMs?: number;
  failureThreshold?: number;
}

/** Shows a volume, or a directory of the server's host, at `path`. Set one of the first two. */
export interface MountOptions {
  volumeId?: string;
  hostPath?: string;
  path: string;
  readOnly?: boolean;
  /** Start even if the volume is over its limit, to delete files from it. In text, `:allow-full`. */
  allowFull?: boolean;
}

/** A header for HTTPS requests to one host. `header` is `Authorization` by default. */
export interface CredentialOptions {
  host: string;
  header?: string;
  value: string;
}

/** What is given is replaced, and `null` clears it. */
export interface SandboxChanges extends CallOptions {
  labels?: Labels | null;
  secretEnv?: Record<string, string> | null;
  credentials?: readonly CredentialOptions[] | null;
  network?: Word<typeof pb.NetworkMode> | null;
  allowedHosts?: readonly string[] | null;
  idleTimeoutMs?: number | null;
  expireTime?: Date | null;
  /** Sets `expireTime` to this long from now. Zero is never. */
  ttlMs?: number | null;
}

/** These hold for one command only. */
export interface CommandOptions extends CallOptions {
  /** Of any size. Without it, standard input is at its end. */
  stdin?: Data;
  env?: Record<string, string>;
  secretEnv?: Record<string, string>;
  cwd?: string;
  user?: string;
  /** The command is then killed, and its outcome is `timed_out`. */
  timeoutMs?: number;
  /** Repeating a command with the same id gives its result again and runs nothing twice. */
  commandId?: string;
  /** For graders: none of the session's state or start-up files, and no PATH entry that a user can write. */
  cleanEnv?: boolean;
}

export interface CaptureOptions {
  /** How much of the end of each output to keep. */
  maxOutputBytes?: Size;
  /** Throw unless the exit code is 0. */
  check?: boolean;
}

export function bearerCredential(host: string, token: string): CredentialOptions {
  if (!text("the token", token).trim()) throw new TypeError("the token is empty");
  return { host, value: `Bearer ${token.trim()}` };
}

/** As git and package registries expect. */
export function basicCredential(host: string, user: string, password: string): CredentialOptions {
  if (text("the user", user).includes(":")) {
    throw new TypeError("the user has a colon, which would be taken for the start of the password");
  }
  const login = new TextEncoder().encode(`${user.trim()}:${text("the password", password).trim()}`);
  return { host, value: `Basic ${base64Encode(login)}` };
}

type Spec = Init<typeof pb.SandboxSpecSchema>;

export function placement(options: PlacementOptions & CallOptions): [Spec, CallOptions] {
  const { provider, cpus, memoryBytes, maxProcesses, diskBytes, gpu, network, allowedHosts, ...rest } = options;
  const sizes = { memoryBytes: int64("memoryBytes", memoryBytes), diskBytes: int64("diskBytes", diskBytes) };
  return [
    { provider, resources: { cpus, maxProcesses, gpu, ...sizes }, network: networkOf(network, allowedHosts) },
    rest,
  ];
}

export function sandboxSpec(options: SpecOptions & CallOptions): [Spec, CallOptions] {
  const { image, snapshotId, env, secretEnv, user, sudo, workdir, mainCommand, port, ...more } = options;
  const { healthCheck, restartPolicy, credentials, idleTimeoutMs, idleAction, ttlMs, mounts = [], ...others } = more;
  const [{ provider, resources, network }, rest] = placement(others);
  const spec: Spec = {
    ...{ provider, resources, network, image, snapshotId, user, workdir, port },
    env: textMap("env", env),
    secretEnv: textMap("secretEnv", secretEnv),
    sudo: flag("sudo", sudo),
    mainCommand:
      mainCommand && typeof mainCommand === "string"
        ? ["/bin/sh", "-c", mainCommand]
        : texts("mainCommand", mainCommand || []),
    healthCheck: healthCheck && healthCheckOf(healthCheck),
    restartPolicy: enumNumber(pb.RestartPolicySchema, "restartPolicy", restartPolicy),
    credentials: credentials?.map(credentialOf),
    idleTimeout: duration("idleTimeoutMs", idleTimeoutMs),
    idleAction: enumNumber(pb.IdleActionSchema, "idleAction", idleAction),
    ttl: duration("ttlMs", ttlMs),
    mounts: [mounts].flat().map((mount) => mountOf(typeof mount === "string" ? parseMount(mount) : mount)),
  };
  return [spec, rest];
}

export function updateRequest(changes: SandboxChanges): [Init<typeof UpdateSandboxRequestSchema>, CallOptions] {
  const { labels, secretEnv, credentials, network, allowedHosts, idleTimeoutMs, expireTime, ttlMs, ...rest } = changes;
  if (ttlMs !== undefined && expireTime !== undefined) throw new TypeError("give ttlMs or expireTime, not both");
  const expiry = ttlMs ? new Date(Date.now() + milliseconds("ttlMs", ttlMs)) : expireTime;
  const given = {
    labels: [labels],
    secret_env: [secretEnv],
    credentials: [credentials],
    network: [network, allowedHosts],
    idle_timeout: [idleTimeoutMs],
    expire_time: [expireTime, ttlMs],
  };
  const paths = Object.entries(given).flatMap(([path, values]) =>
    values.some((value) => value !== undefined) ? [path] : [],
  );
  const request = {
    labels: textMap("labels", labels),
    secretEnv: textMap("secretEnv", secretEnv),
    credentials: credentials?.map(credentialOf),
    network: networkOf(network, allowedHosts),
    idleTimeout: duration("idleTimeoutMs", idleTimeoutMs),
    expireTime: expiry ? timestampFromDate(expiry) : undefined,
    updateMask: { paths },
  };
  return [request, rest];
}

export function commandSpec(
  command: CommandLine,
  stdin: Uint8Array | undefined,
  options: Omit<CommandOptions, "stdin" | "commandId">,
): [Init<typeof CommandSpecSchema>, CallOptions] {
  const { env, secretEnv, cwd, user, timeoutMs, cleanEnv, ...rest } = options;
  const spec = {
    // The API takes an empty script for a missing one. A blank one does nothing, as "" does in bash.
    ...(typeof command === "string" ? { script: command || " " } : { argv: texts("command", command) }),
    ...{ stdin, cwd, user },
    env: textMap("env", env),
    secretEnv: textMap("secretEnv", secretEnv),
    timeout: duration("timeoutMs", timeoutMs),
    cleanEnv: flag("cleanEnv", cleanEnv),
  };
  return [spec, rest];
}

function networkOf(mode?: string | null, hosts?: readonly string[] | null): Init<typeof pb.NetworkSchema> | undefined {
  if (mode == null && hosts == null) return undefined;
  const implied = hosts?.length ? "allowlist" : "none";
  return {
    mode: enumNumber(pb.NetworkModeSchema, "network", mode ?? implied),
    allowedHosts: texts("allowedHosts", hosts),
  };
}

function healthCheckOf(check: HealthCheckOptions): Init<typeof pb.HealthCheckSchema> {
  const { httpPath, tcpPort, command, intervalMs, timeoutMs, failureThreshold, ...unknown } = check;
  refuseUnknown(unknown);
  return {
    ...{ httpPath, tcpPort, failureThreshold },
    command: texts("healthCheck.command", command),
    interval: duration("healthCheck.intervalMs", intervalMs),
    timeout: duration("healthCheck.timeoutMs", timeoutMs),
  };
}

function credentialOf({ host, header, value, ...unknown }: CredentialOptions): Init<typeof pb.CredentialSchema> {
  refuseUnknown(unknown);
  return { host: text("a credential's host", host), header, value: text("a credential's value", value) };
}

function mountOf({
  volumeId,
  hostPath,
  path,
  readOnly,
  allowFull,
  ...unknown
}: MountOptions): Init<typeof pb.MountSchema> {
  refuseUnknown(unknown);
  return { volumeId, hostPath, path, readOnly: flag("readOnly", readOnly), allowFull: flag("allowFull", allowFull) };
}

/** As for `docker run -v`. A relative directory begins at this process's. */
function parseMount(words: string): MountOptions {
  const found = /^([^:]+):([^:]+)(?::(ro|rw|allow[-_]full)?)?$/i.exec(words);
  if (!found)
    throw new TypeError(`"${words}" is not SOURCE:PATH or SOURCE:PATH:ro, as in cache:/cache or .:/workspace`);
  const [, source, path, mode = ""] = found;
  const mount = { path, readOnly: /^ro/i.test(mode), allowFull: /^allow/i.test(mode) };
  if (!/^[.~]|\//.test(source)) return { ...mount, volumeId: source };
  return { ...mount, hostPath: source.startsWith("/") ? source : platform.absolutePath(source) };
}
