/// <reference lib="esnext.disposable" preserve="true" />
export { Code, ConnectError } from "@connectrpc/connect";
export { Client, type ClientOptions, type RunOnceOptions, type SandboxOptions } from "./client.js";
export * from "./errors/codes.js";
export { errorDetails, type ErrorDetails } from "./errors/details.js";
export * from "./errors/failures.js";
export * from "./errors/reasons.js";
export type { BuildOptions, BuildSource } from "./handles/builds.js";
export type { CommandHandle, TerminalSize } from "./handles/command.js";
export type { EventOptions, EventStream } from "./handles/events.js";
export type { Files, ReadOptions, SearchOptions, TextEdit, TransferOptions } from "./handles/files.js";
export type { CellOptions, ExecOptions, Runner, SpawnOptions, StreamOptions } from "./handles/runner.js";
export type { LogOptions, PortOptions, SandboxHandle, SessionOptions } from "./handles/sandbox.js";
export type { SessionHandle } from "./handles/session.js";
export type { OutputReader, Stream } from "./handles/streams.js";
export { basicCredential, bearerCredential } from "./options.js";
export type {
  CaptureOptions,
  CommandLine,
  CommandOptions,
  CredentialOptions,
  HealthCheckOptions,
  Labels,
  MountOptions,
  PlacementOptions,
  SandboxChanges,
  SpecOptions,
} from "./options.js";
export type { ServerSettings } from "./platform/contract.js";
export type * from "./records.js";
export type { WatchOptions } from "./watch.js";
export type { CallOptions } from "./wire/caller.js";
export type { Data } from "./wire/data.js";
export type { Size } from "./wire/encoding.js";
export * from "./gen/sandkeeper/v1/build_pb.js";
export * from "./gen/sandkeeper/v1/code_pb.js";
export * from "./gen/sandkeeper/v1/command_pb.js";
export * from "./gen/sandkeeper/v1/event_pb.js";
export * from "./gen/sandkeeper/v1/file_service_pb.js";
export * from "./gen/sandkeeper/v1/sandbox_pb.js";
export * from "./gen/sandkeeper/v1/sandbox_service_pb.js";
export * from "./gen/sandkeeper/v1/server_info_pb.js";
export * from "./gen/sandkeeper/v1/session_service_pb.js";
export * from "./gen/sandkeeper/v1/stream_pb.js";
export * from "./gen/sandkeeper/v1/volume_service_pb.js";
export * from "./gen/sandkeeper/v1/webhook_service_pb.js";
