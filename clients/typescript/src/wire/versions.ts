// The options that a server from the first release would ignore without an error.
//
// Protobuf skips the fields that it does not know. Such a server would start a sandbox without its mounts, or run a
// grader in the agent's own shell, and report success.
import type { GetServerInfoResponse } from "../gen/sandkeeper/v1/server_info_pb.js";

/** Each of these fields means the same in every request that has it. */
interface NewerFields {
  spec?: { mounts?: unknown[]; credentials?: unknown[]; sudo?: boolean };
  command?: { cleanEnv?: boolean };
  credentials?: unknown[];
  service?: boolean;
  depth?: number;
  noWake?: boolean;
}

/** Every later one reports this limit. */
export function isFirstRelease(server: GetServerInfoResponse): boolean {
  return !server.limits?.maxMounts;
}

/** Those that `request` uses. */
export function newerOptions(request: object): string[] {
  const { spec, command, credentials, service, depth = 1, noWake }: NewerFields = request;
  const used = {
    mounts: spec?.mounts?.length,
    credentials: (spec?.credentials ?? credentials)?.length,
    sudo: spec?.sudo,
    cleanEnv: command?.cleanEnv,
    service,
    depth: depth > 1,
    noWake,
  };
  return Object.entries(used).flatMap(([name, value]) => (value ? [name] : []));
}
