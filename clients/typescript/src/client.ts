import type { MessageInitShape } from "@bufbuild/protobuf";
import { type Client as Stub, Code, ConnectError, createClient, type Interceptor } from "@connectrpc/connect";

import { platform } from "#platform";

import { ConnectionFailedError, SandkeeperError, ServerOutdatedError } from "./errors/codes.js";
import * as reasons from "./errors/reasons.js";
import type { LifecycleEvent, WatchLifecycleEventsRequestSchema } from "./gen/sandkeeper/v1/event_pb.js";
import { FileService } from "./gen/sandkeeper/v1/file_service_pb.js";
import { SandboxStateSchema, SnapshotSchema } from "./gen/sandkeeper/v1/sandbox_pb.js";
import { SandboxService } from "./gen/sandkeeper/v1/sandbox_service_pb.js";
import { GetServerInfoResponseSchema } from "./gen/sandkeeper/v1/server_info_pb.js";
import { SessionService } from "./gen/sandkeeper/v1/session_service_pb.js";
import { VolumeSchema, VolumeService } from "./gen/sandkeeper/v1/volume_service_pb.js";
import {
  DeliveryStateSchema,
  WebhookDeliverySchema,
  WebhookSchema,
  WebhookService,
} from "./gen/sandkeeper/v1/webhook_service_pb.js";
import { build, type BuildOptions, type BuildSource } from "./handles/builds.js";
import { type EventOptions, EventStream, pastEvents } from "./handles/events.js";
import { captured, checked } from "./handles/output.js";
import { SandboxHandle } from "./handles/sandbox.js";
import { Stream } from "./handles/streams.js";
import {
  type CaptureOptions,
  type CommandLine,
  commandSpec,
  type Labels,
  sandboxSpec,
  type SpecOptions,
} from "./options.js";
import type { PrivateServer, ServerSettings } from "./platform/contract.js";
import type {
  DeliveryInfo,
  EventInfo,
  ExecResult,
  SandboxInfo,
  ServerInfo,
  SnapshotInfo,
  VolumeInfo,
  WebhookInfo,
} from "./records.js";
import { watchEvents, type WatchOptions } from "./watch.js";
import { Caller, type CallOptions, CLEANUP } from "./wire/caller.js";
import { cleanUp, wasGivenUp } from "./wire/cleanup.js";
import { type Channel, Connection } from "./wire/connection.js";
import { asBytes } from "./wire/data.js";
import { plain } from "./wire/decoding.js";
import { duration, enumNumber, int64, milliseconds, newId, type Size, textMap, texts } from "./wire/encoding.js";
import { httpChannel } from "./wire/http.js";

export interface ClientOptions {
  /**
   * The gRPC port: `host:port` (plain text on loopback, TLS elsewhere or with a CA file), `http://host:port`,
   * `https://host:port` or `unix:PATH`. Defaults to `SANDKEEPER_ADDRESS`, then `127.0.0.1:50051`.
   */
  address?: string;
  /** The HTTP port instead, such as `http://127.0.0.1:50053`. The client then needs nothing but `fetch`. */
  httpUrl?: string;
  /** Defaults to `SANDKEEPER_API_KEY`. */
  apiKey?: string;
  /** For gRPC, a PEM file of the certificates to trust. Defaults to `SANDKEEPER_CA_FILE`, then the system's. */
  caFile?: string;
  /** For `httpUrl`, a replacement for the global `fetch`. */
  fetch?: typeof fetch;
  /** How long a call waits for a server that has gone away; 60 s by default. The stubs never wait. */
  retryForMs?: number;
  /** Reading files, sessions and commands wakes no sandbox, and throws `SandboxStoppedError` instead. */
  noWake?: boolean;
}

export interface SandboxOptions extends SpecOptions, CallOptions {
  /** The same id and options find the same sandbox again. */
  sandboxId?: string;
  labels?: Labels;
}

export interface RunOnceOptions extends SpecOptions, CaptureOptions, CallOptions {
  /** Written first, by path. */
  files?: Record<string, string | Uint8Array>;
  stdin?: string | Uint8Array;
  timeoutMs?: number;
  cleanEnv?: boolean;
}

const rpc = SandboxService.method;
const volumeRpc = VolumeService.method;
const webhookRpc = WebhookService.method;
// The create never began, or its connection broke, after which the server destroys the sandbox by itself.
// Any other error, even one about an argument, may come from the start, which leaves a failed sandbox.
const NOTHING_TO_DESTROY = [
  ConnectionFailedError,
  reasons.OverloadedError,
  reasons.RateLimitedError,
  reasons.ReadOnlyKeyError,
  reasons.SandboxExistsError,
  reasons.UnauthenticatedError,
  ServerOutdatedError,
  RangeError,
  TypeError,
];

/**
 * A connection to a server, which is opened on first use and again whenever it breaks. The methods retry and throw
 * typed errors. The properties are the services' bare stubs, which do neither.
 */
export class Client implements AsyncDisposable {
  readonly sandboxes: Stub<typeof SandboxService>;
  readonly sessions: Stub<typeof SessionService>;
  readonly files: Stub<typeof FileService>;
  readonly volumes: Stub<typeof VolumeService>;
  readonly webhooks: Stub<typeof WebhookService>;
  readonly #connection: Connection;
  readonly #closed = new AbortController();
  #server?: PrivateServer;
  #serverStopped?: Promise<void>;

  constructor(options: ClientOptions = {}) {
    const channel = channelOf(options);
    const retryForMs = milliseconds("retryForMs", options.retryForMs ?? 60_000);
    this.#connection = new Connection(channel, retryForMs, Boolean(options.noWake));
    this.sandboxes = createClient(SandboxService, channel.transport);
    this.sessions = createClient(SessionService, channel.transport);
    this.files = createClient(FileService, channel.transport);
    this.volumes = createClient(VolumeService, channel.transport);
    this.webhooks = createClient(WebhookService, channel.transport);
  }

  /** A client of a private server, which destroys its sandboxes when the client is closed or the script ends. */
  static async local(settings: ServerSettings = {}): Promise<Client> {
    const server = await platform.startServer(settings);
    const client = new Client({ address: server.address, apiKey: "", caFile: "" });
    client.#server = server;
    return client;
  }

  /**
   * A sandbox for `await using`. Unlike `createSandbox`, it leaves nothing behind if the start fails, or if the
   * client is closed before the block ends.
   */
  async sandbox(options: SandboxOptions = {}): Promise<SandboxHandle> {
    const sandboxId = options.sandboxId || newId();
    try {
      const sandbox = await this.#create(sandboxId, options);
      this.#connection.openBlocks.set(sandbox.info.uid, sandboxId);
      return sandbox;
    } catch (error) {
      if (wasGivenUp(this.#connection, options, error)) throw error;
      if (NOTHING_TO_DESTROY.some((kind) => error instanceof kind)) throw error;
      const destroying = options.sandboxId
        ? this.#destroyIfFailedWith(sandboxId, error as Error)
        : this.destroySandbox(sandboxId, CLEANUP);
      await destroying.catch(() => {});
      throw error;
    }
  }

  /** Creates a sandbox that lasts until it is destroyed. With `wait: false` it resolves while the sandbox starts. */
  async createSandbox(options: SandboxOptions & { wait?: boolean } = {}): Promise<SandboxHandle> {
    return this.#create(options.sandboxId || newId(), options);
  }

  async getSandbox(sandboxId: string, options?: CallOptions): Promise<SandboxHandle> {
    const { sandbox } = await this.#caller(options).call(rpc.getSandbox, { sandboxId });
    return new SandboxHandle(this.#connection, sandbox!);
  }

  /** The sandboxes that have all of `labels` and are in one of `states`. */
  async listSandboxes(
    options: CallOptions & { labels?: Labels; states?: readonly SandboxInfo["state"][] } = {},
  ): Promise<SandboxHandle[]> {
    const { labels, states, ...rest } = options;
    const numbers = texts("states", states).map((state) => enumNumber(SandboxStateSchema, "a state", state));
    const request = { labels: textMap("labels", labels), states: numbers };
    const records = await this.#caller(rest).list(rpc.listSandboxes, request, (page) => page.sandboxes);
    return records.map((record) => new SandboxHandle(this.#connection, record));
  }

  /** Removes whichever sandbox has the id. If none has, that is no error. */
  async destroySandbox(sandboxId: string, options?: CallOptions): Promise<void> {
    await this.#caller(options).call(rpc.destroySandbox, { sandboxId });
  }

  /**
   * Removes the sandboxes that have all of `labels`, and returns their ids. If one cannot be removed, the others
   * still are, and then its error is thrown.
   */
  async destroySandboxes({ labels, ...rest }: CallOptions & { labels: Labels }): Promise<string[]> {
    const request = { labels: textMap("labels", labels) };
    if (!Object.keys(request.labels).length) throw new TypeError("labels is empty, and so would match every sandbox");
    const caller = this.#caller(rest);
    const records = await caller.list(rpc.listSandboxes, request, (page) => page.sandboxes);
    let failure;
    for (const { sandboxId, uid } of records) {
      try {
        await caller.call(rpc.destroySandbox, { sandboxId, ifUid: uid });
      } catch (error) {
        if (!(error instanceof SandkeeperError) || error instanceof ConnectionFailedError) throw error;
        if (!(error instanceof reasons.UidChangedError)) failure ??= error;
      }
    }
    if (failure) throw failure;
    return records.map((record) => record.sandboxId);
  }

  /**
   * Writes `files` and runs one command in a throw-away sandbox, in one call that is never repeated. The input must
   * fit one request, and by default the last 256 KiB of each output are returned.
   */
  async runOnce(command: CommandLine, options: RunOnceOptions = {}): Promise<ExecResult> {
    const { files = {}, stdin = "", timeoutMs, cleanEnv, maxOutputBytes, check, ...others } = options;
    const [spec, rest] = sandboxSpec(others);
    const response = await this.#caller(rest).callOnce(rpc.runOnce, {
      spec,
      files: Object.entries(files).map(([path, data]) => ({ path, data: asBytes(`the file ${path}`, data) })),
      command: commandSpec(command, asBytes("stdin", stdin), { timeoutMs, cleanEnv })[0],
      maxOutputBytes: int64("maxOutputBytes", maxOutputBytes),
    });
    return checked(captured(response), check);
  }

  /** Builds a Dockerfile into a snapshot. Unchanged steps do not run, and one that fails throws `BuildFailedError`. */
  build(source: BuildSource, options: BuildOptions = {}): Promise<SnapshotInfo> {
    return build(this.#connection, source, options);
  }

  async listSnapshots(options: CallOptions & { sandboxId?: string; labels?: Labels } = {}): Promise<SnapshotInfo[]> {
    const { sandboxId, labels, ...rest } = options;
    const request = { sandboxId, labels: textMap("labels", labels) };
    const records = await this.#caller(rest).list(rpc.listSnapshots, request, (page) => page.snapshots);
    return records.map((record) => plain(SnapshotSchema, record));
  }

  /** Sandboxes that were made from it keep their files. */
  async deleteSnapshot(snapshotId: string, options?: CallOptions): Promise<void> {
    await this.#caller(options).callOnce(rpc.deleteSnapshot, { snapshotId });
  }

  /** Makes an empty volume, for the option `mounts`. The same id and options find it again. */
  async createVolume(
    options: CallOptions & { volumeId?: string; provider?: string; sizeBytes?: Size; labels?: Labels } = {},
  ): Promise<VolumeInfo> {
    const { volumeId, provider, sizeBytes, labels, ...rest } = options;
    const { volume } = await this.#caller(rest).call(volumeRpc.createVolume, {
      volumeId: volumeId || newId(),
      provider,
      sizeBytes: int64("sizeBytes", sizeBytes),
      labels: textMap("labels", labels),
    });
    return plain(VolumeSchema, volume);
  }

  async listVolumes({ labels, ...rest }: CallOptions & { labels?: Labels } = {}): Promise<VolumeInfo[]> {
    const request = { labels: textMap("labels", labels) };
    const records = await this.#caller(rest).list(volumeRpc.listVolumes, request, (page) => page.volumes);
    return records.map((record) => plain(VolumeSchema, record));
  }

  /** Removes it and its files. It throws `VolumeInUseError` while any sandbox names it. */
  async deleteVolume(volumeId: string, options?: CallOptions): Promise<void> {
    await this.#caller(options).callOnce(volumeRpc.deleteVolume, { volumeId });
  }

  /** The events so far, or those after `cursor`, fetched page by page. */
  events(options: EventOptions & { limit?: number; newestFirst?: boolean } = {}): Stream<EventInfo> {
    return pastEvents(this.#connection, options);
  }

  /**
   * Events as they happen, with no gap or repeat, however long the server is away. It begins after `cursor`;
   * without one, at the oldest event kept if `fromBeginning`, or else when the promise resolves.
   */
  async streamEvents(options: EventOptions & { fromBeginning?: boolean } = {}): Promise<EventStream> {
    return new EventStream(this.#connection, options).begun();
  }

  /** As `streamEvents`, but with the generated messages and the errors of the stubs. */
  watchEvents(
    request: MessageInitShape<typeof WatchLifecycleEventsRequestSchema> = {},
    options: WatchOptions = {},
  ): AsyncGenerator<LifecycleEvent, void> {
    return watchEvents(this.sandboxes, request, options, this.#closed.signal);
  }

  /** Registers a URL for the events from now on. Save the result's `secret`, which no later call shows. */
  async createWebhook(
    url: string,
    options: CallOptions & { webhookId?: string; eventTypes?: readonly string[]; labels?: Labels } = {},
  ): Promise<WebhookInfo & { secret: string }> {
    const { webhookId, eventTypes, labels, ...rest } = options;
    const { webhook, secret } = await this.#caller(rest).call(webhookRpc.createWebhook, {
      url,
      webhookId: webhookId || newId(),
      eventTypes: texts("eventTypes", eventTypes),
      labels: textMap("labels", labels),
    });
    return { ...plain(WebhookSchema, webhook), secret };
  }

  async listWebhooks(options?: CallOptions): Promise<WebhookInfo[]> {
    const records = await this.#caller(options).list(webhookRpc.listWebhooks, {}, (page) => page.webhooks);
    return records.map((record) => plain(WebhookSchema, record));
  }

  async deleteWebhook(webhookId: string, options?: CallOptions): Promise<void> {
    await this.#caller(options).callOnce(webhookRpc.deleteWebhook, { webhookId });
  }

  /** Returns a new secret. For `overlapMs`, deliveries are signed with the old one too. */
  async rotateWebhookSecret(webhookId: string, options: CallOptions & { overlapMs?: number } = {}): Promise<string> {
    const { overlapMs, ...rest } = options;
    const request = { webhookId, overlap: duration("overlapMs", overlapMs) };
    return (await this.#caller(rest).callOnce(webhookRpc.rotateWebhookSecret, request)).secret;
  }

  /** The deliveries that match, each with the outcome of its last attempt. */
  webhookDeliveries(
    options: CallOptions & { webhookId?: string; eventId?: string; state?: DeliveryInfo["state"] } = {},
  ): Stream<DeliveryInfo> {
    const { webhookId, eventId, state, ...rest } = options;
    const request = { webhookId, eventId, state: enumNumber(DeliveryStateSchema, "state", state) };
    return new Stream(this.#caller(rest), async function* (caller) {
      for await (const { deliveries } of caller.pages(webhookRpc.listWebhookDeliveries, request)) {
        yield* deliveries.map((delivery) => plain(WebhookDeliverySchema, delivery));
      }
    });
  }

  /** Sends again what followed `cursor`, or every event that is kept, and enables the webhook. */
  async redeliverEvents(webhookId: string, { cursor, ...rest }: CallOptions & { cursor?: string } = {}): Promise<void> {
    await this.#caller(rest).call(webhookRpc.redeliverEvents, { webhookId, cursor });
  }

  /** The server's version, its providers with what each can do, and its limits. */
  async serverInfo(options?: CallOptions): Promise<ServerInfo> {
    return plain(GetServerInfoResponseSchema, await this.#caller(options).call(rpc.getServerInfo, {}));
  }

  /** Ends every open call and watch. Sandboxes go on running, except those from `sandbox` and a private server's. */
  close(): void {
    this.#closed.abort();
    // Other tasks may still be in their blocks, as after an error in `Promise.all`, and the script may now exit.
    for (const [ifUid, sandboxId] of this.#connection.openBlocks) {
      void cleanUp(this.#connection, (caller) => caller.callOnce(rpc.destroySandbox, { sandboxId, ifUid }));
    }
    this.#connection.openBlocks.clear();
    this.#connection.close();
    this.#serverStopped ??= this.#server?.stop();
  }

  /** As `close`, and waits for the clean-up, and for a private server to end. */
  async [Symbol.asyncDispose](): Promise<void> {
    this.close();
    await this.#connection.cleanedUp();
    await this.#serverStopped;
  }

  async #create(sandboxId: string, options: SandboxOptions & { wait?: boolean }): Promise<SandboxHandle> {
    const { sandboxId: givenId, labels, wait = true, ...others } = options;
    const [spec, rest] = sandboxSpec(others);
    const request = { sandboxId, spec, labels: textMap("labels", labels), noWait: !wait };
    const caller = this.#caller(rest);
    try {
      return new SandboxHandle(this.#connection, (await caller.call(rpc.createSandbox, request)).sandbox!);
    } catch (error) {
      if (!givenId && wasGivenUp(this.#connection, rest, error)) {
        await cleanUp(this.#connection, (caller) => caller.callOnce(rpc.destroySandbox, { sandboxId }));
      }
      throw error;
    }
  }

  /** An id that the caller chose may name somebody else's sandbox. */
  async #destroyIfFailedWith(sandboxId: string, failure: Error): Promise<void> {
    const found = await this.getSandbox(sandboxId, CLEANUP);
    const { state, stateMessage } = found.info;
    if (state === "failed" && stateMessage && failure.message.includes(stateMessage)) await found.destroy(CLEANUP);
  }

  #caller(options?: CallOptions): Caller {
    return Caller.of(this.#connection, options);
  }
}

function channelOf({ address, httpUrl, apiKey, caFile, fetch }: ClientOptions): Channel {
  const env = globalThis.process?.env ?? {};
  const key = (apiKey ?? env.SANDKEEPER_API_KEY)?.trim();
  const interceptors = key ? [bearer(key)] : [];
  if (httpUrl === undefined) {
    const target = (address ?? env.SANDKEEPER_ADDRESS)?.trim() || "127.0.0.1:50051";
    return platform.grpcChannel(target, caFile ?? env.SANDKEEPER_CA_FILE, interceptors);
  }
  if (address) throw new TypeError("give address for gRPC or httpUrl for the HTTP port, not both");
  if (caFile) throw new TypeError("fetch takes no caFile; in Node, name the file in NODE_EXTRA_CA_CERTS");
  return httpChannel(httpUrl.trim(), interceptors, fetch);
}

function bearer(apiKey: string): Interceptor {
  return (next) => async (request) => {
    // The error of `set` would quote the key.
    if (!/^[ -~]+$/.test(apiKey))
      throw new ConnectError("the API key has characters that no key has", Code.Unauthenticated);
    request.header.set("authorization", `Bearer ${apiKey}`);
    return next(request);
  };
}
