// Sends a Dockerfile and its files to the server, and follows the build.
import type { MessageInitShape } from "@bufbuild/protobuf";

import { platform } from "#platform";

import { BuildContextNotFoundError, InternalError } from "../errors/reasons.js";
import type { BuildSnapshotRequestSchema } from "../gen/sandkeeper/v1/build_pb.js";
import { SnapshotSchema } from "../gen/sandkeeper/v1/sandbox_pb.js";
import { SandboxService } from "../gen/sandkeeper/v1/sandbox_service_pb.js";
import { type Labels, placement, type PlacementOptions } from "../options.js";
import type { SnapshotInfo } from "../records.js";
import { Caller, type CallOptions } from "../wire/caller.js";
import type { Connection } from "../wire/connection.js";
import { acceptData, type Data, utf8Decoder } from "../wire/data.js";
import { plain } from "../wire/decoding.js";
import { text, textMap } from "../wire/encoding.js";
import { Retries } from "../wire/retries.js";
import { committed, type Payload, payloadFrom, payloadOf, sending } from "./transfers.js";

/** A local directory, or a Dockerfile's text with an uncompressed tar archive of the files that it copies. */
export type BuildSource = string | { dockerfile: string; context?: Exclude<Data, string> };

export interface BuildOptions extends PlacementOptions, CallOptions {
  /** The result replaces an earlier build's with this id. Without one, the same build gives the same snapshot. */
  snapshotId?: string;
  /** For a directory: a path like any other, and DIRECTORY/Dockerfile by default. */
  dockerfile?: string;
  buildArgs?: Record<string, string>;
  /** The stage to build. */
  target?: string;
  noCache?: boolean;
  labels?: Labels;
  /** Is given the build's log, piece by piece. */
  onOutput?: (text: string) => void;
}

const rpc = SandboxService.method;
// A server that restarts loses its contexts, and a balancer may send the two calls to different servers.
const UPLOADS = 8;
const INTERRUPTIONS = 8;

/** A repeat says the same things again, which is no progress: a step that always breaks must end the build. */
class BuildRetries extends Retries {
  #interruptions = 0;
  #hasSpoken = false;

  override progressed(): void {
    super.progressed();
    this.#hasSpoken = true;
  }

  override pauseAfter(error: unknown): number {
    if (this.#hasSpoken && ++this.#interruptions > INTERRUPTIONS) throw error;
    this.#hasSpoken = false;
    return super.pauseAfter(error);
  }
}

export async function build(connection: Connection, source: BuildSource, options: BuildOptions): Promise<SnapshotInfo> {
  const { snapshotId, dockerfile: path, buildArgs, target, noCache, labels, onOutput = () => {}, ...others } = options;
  const [spec, rest] = placement({
    ...others,
    network: others.network ?? (others.allowedHosts ? undefined : "public"),
  });
  const caller = Caller.of(connection, rest);
  const maps = { buildArgs: textMap("buildArgs", buildArgs), labels: textMap("labels", labels) };
  const { dockerfile, context } = await open(source, path);
  const upload = (data: Data) => caller.upload(rpc.uploadBuildContext, (caller) => committed(caller, data));
  for (let uploads = 1; ; uploads++) {
    const contextId = context && (await sending(caller, context, upload)).contextId;
    try {
      return await follow(caller, { snapshotId, dockerfile, contextId, target, noCache, spec, ...maps }, onOutput);
    } catch (error) {
      if (!(error instanceof BuildContextNotFoundError && context?.repeatable) || uploads === UPLOADS) throw error;
    }
  }
}

async function open(source: BuildSource, path?: string): Promise<{ dockerfile: string; context?: Payload }> {
  if (typeof source === "string") {
    const { dockerfile, context } = await platform.openBuild(source, path);
    return { dockerfile, context: payloadFrom(context) };
  }
  if (path !== undefined) throw new TypeError("the option dockerfile is for a build from a directory");
  if (source.context) acceptData("context", source.context);
  return { dockerfile: text("dockerfile", source.dockerfile), context: source.context && payloadOf(source.context) };
}

async function follow(
  caller: Caller,
  request: MessageInitShape<typeof BuildSnapshotRequestSchema>,
  onOutput: (text: string) => void,
): Promise<SnapshotInfo> {
  const decoder = utf8Decoder();
  let midLine = false;
  const say = (words: string) => {
    if (!words) return;
    midLine = !words.endsWith("\n");
    onOutput(words);
  };
  for await (const { message } of caller.stream(rpc.buildSnapshot, request, new BuildRetries(caller.connection))) {
    if (message.case === "output") say(decoder.decode(message.value, { stream: true }));
    if (message.case !== "step" && message.case !== "snapshot") continue;
    say(decoder.decode());
    if (midLine) say("\n");
    if (message.case === "snapshot") return plain(SnapshotSchema, message.value);
    const { number, count, instruction, cached } = message.value;
    say(`[${number}/${count}] ${instruction}${cached ? " (cached)" : ""}\n`);
  }
  throw new InternalError("the server ended the build without a result");
}
