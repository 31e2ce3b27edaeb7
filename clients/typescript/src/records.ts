// What the server reports, as plain objects. The fields are those of the messages in docs/api.md.
import type { CodeError } from "./gen/sandkeeper/v1/code_pb.js";
import type { Command, CommandResult } from "./gen/sandkeeper/v1/command_pb.js";
import type { LifecycleEvent } from "./gen/sandkeeper/v1/event_pb.js";
import type { EditFileResponse, FileInfo, SearchFilesResponse } from "./gen/sandkeeper/v1/file_service_pb.js";
import type { LogEntry, Sandbox, Snapshot } from "./gen/sandkeeper/v1/sandbox_pb.js";
import type { CheckSandboxHealthResponse, GetSandboxUsageResponse } from "./gen/sandkeeper/v1/sandbox_service_pb.js";
import type { GetServerInfoResponse } from "./gen/sandkeeper/v1/server_info_pb.js";
import type { Session } from "./gen/sandkeeper/v1/session_service_pb.js";
import type { Volume } from "./gen/sandkeeper/v1/volume_service_pb.js";
import type { Webhook, WebhookDelivery } from "./gen/sandkeeper/v1/webhook_service_pb.js";
import type { Plain } from "./wire/decoding.js";

export interface SandboxInfo extends Plain<Sandbox> {}
export interface SessionInfo extends Plain<Session> {}
export interface CommandInfo extends Plain<Command> {}
export interface SnapshotInfo extends Plain<Snapshot> {}
export interface VolumeInfo extends Plain<Volume> {}
export interface WebhookInfo extends Plain<Webhook> {}
export interface DeliveryInfo extends Plain<WebhookDelivery> {}
export interface EventInfo extends Plain<LifecycleEvent> {}
export interface ServerInfo extends Plain<GetServerInfoResponse> {}
export interface Health extends Plain<CheckSandboxHealthResponse> {}
export interface Usage extends Plain<GetSandboxUsageResponse> {}
export interface LogLine extends Plain<LogEntry> {}
export interface FileEntry extends Plain<FileInfo> {}
export interface EditResult extends Plain<EditFileResponse> {}
export interface SearchResult extends Plain<SearchFilesResponse> {}

export interface WatchedChange {
  path: string;
  /** `overflow` says that changes were missed, and has the watched path as it was given. */
  kind: "created" | "modified" | "removed" | "overflow";
}

/** How a command ended. */
export interface CommandEnd extends Plain<CommandResult> {
  /** The exit code is 0. */
  ok: boolean;
}

/** How a command ended, and what it wrote. */
export interface ExecResult extends CommandEnd {
  commandId: string;
  /** As UTF-8, with U+FFFD for invalid bytes. */
  stdout: string;
  stderr: string;
  /** Both as one text, in the order in which the sandbox read them. */
  output: string;
  stdoutBytes: Uint8Array;
  stderrBytes: Uint8Array;
  /** The beginning of an output was dropped; its end is here. */
  truncated: boolean;
}

/** A piece of a command's output. */
export interface OutputPiece {
  stream: "stdout" | "stderr";
  /** The exact bytes, which may end within a character. */
  data: Uint8Array;
  /** `data` as UTF-8. A character that is split between two pieces is in the second. */
  text: string;
  /** Where a command's `stream` goes on after this piece. */
  nextOffset: number;
}

/** One output of a cell, as in Jupyter. */
export interface CellOutput {
  kind: "stdout" | "stderr" | "display" | "value" | "error";
  /** A stream's text, the `text/plain` form of a display or a value, or an error's traceback. */
  text: string;
  /** The forms of a display or a value, by MIME type. */
  data: Record<string, Uint8Array>;
  error?: Plain<CodeError>;
}

/** How a cell ended. One that raised has exited with code 1. */
export interface CellEnd extends CommandEnd {
  /** The interpreter ended, during this cell or since the last one, and its variables are gone. */
  interpreterRestarted: boolean;
}

/** How a cell ended, and its outputs. */
export interface CellResult extends CellEnd {
  commandId: string;
  outputs: CellOutput[];
  stdout: string;
  stderr: string;
  /** That of the last expression, unless it was None. */
  value?: CellOutput;
  error?: Plain<CodeError>;
  /** Each figure, and whatever else has a PNG form. */
  images: Uint8Array[];
  /** Some output was dropped: the oldest text first. */
  truncated: boolean;
}
