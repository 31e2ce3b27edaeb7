// gRPC, which needs Node's HTTP/2.
import { readFileSync } from "node:fs";
import type { ClientHttp2Stream, ClientSessionRequestOptions, OutgoingHttpHeaders } from "node:http2";
import { connect, isIPv4 } from "node:net";

import type { Interceptor } from "@connectrpc/connect";
import { createGrpcTransport, Http2SessionManager } from "@connectrpc/connect-node";

import type { Channel } from "./connection.js";

const CALL_HEADER = "sandkeeper-local-call";
// Node's windows are 64 KiB, which is all that a download would move in one round trip.
const STREAM_WINDOW_BYTES = 1024 * 1024;
const CONNECTION_WINDOW_BYTES = 16 * STREAM_WINDOW_BYTES;
// Past its default of 10 MB, which a few dozen uploads at once exceed, Node fails calls instead of making them wait.
const SESSION_MEGABYTES = 4096;

/**
 * Destroys each call's HTTP/2 stream when the call ends. Connect only closes it, and Node keeps a closed stream until
 * its data has been read. So a reader that left early would leak the stream, and keep the process from exiting.
 */
class Sessions extends Http2SessionManager {
  readonly #signals = new Map<string, AbortSignal>();
  #calls = 0;

  /** Connect aborts a call's signal however the call ends. Only a header can bring it to `request`. */
  readonly tag: Interceptor = (next) => (request) => {
    const call = String(this.#calls++);
    request.header.set(CALL_HEADER, call);
    this.#signals.set(call, request.signal);
    return next(request).finally(() => this.#signals.delete(call));
  };

  override async request(
    method: string,
    path: string,
    tagged: OutgoingHttpHeaders,
    options: Omit<ClientSessionRequestOptions, "signal">,
  ): Promise<ClientHttp2Stream> {
    const { [CALL_HEADER]: call, ...headers } = tagged;
    const signal = this.#signals.get(String(call));
    const stream = await super.request(method, path, headers, options);
    const { session } = stream;
    if (session && session.state.effectiveLocalWindowSize! < CONNECTION_WINDOW_BYTES) {
      session.setLocalWindowSize(CONNECTION_WINDOW_BYTES);
    }
    // By then Connect has told the server why the stream ends.
    const destroy = () => setImmediate(() => stream.destroy());
    if (signal?.aborted) destroy();
    else signal?.addEventListener("abort", destroy);
    return stream;
  }
}

export function grpcChannel(address: string, caFile: string | undefined, interceptors: Interceptor[]): Channel {
  const socketPath = /^unix:(?:\/\/)?(.+)/.exec(address)?.[1];
  const baseUrl = socketPath ? "http://localhost" : urlOf(address, Boolean(caFile));
  const reaching = socketPath
    ? { createConnection: () => connect(socketPath) }
    : { ca: caFile ? readFileSync(caFile) : undefined };
  const sessionManager = new Sessions(
    baseUrl,
    { pingIntervalMs: 30_000, pingTimeoutMs: 20_000 },
    { ...reaching, settings: { initialWindowSize: STREAM_WINDOW_BYTES }, maxSessionMemory: SESSION_MEGABYTES },
  );
  return {
    address: socketPath ? address : baseUrl,
    transport: createGrpcTransport({ baseUrl, sessionManager, interceptors: [...interceptors, sessionManager.tag] }),
    close: () => sessionManager.abort(),
  };
}

function urlOf(address: string, hasCaFile: boolean): string {
  if (/^https?:\/\//i.test(address)) return address;
  const host = new URL(`http://${address}`).hostname;
  const loopback = host === "localhost" || host === "[::1]" || (isIPv4(host) && host.startsWith("127."));
  return `${loopback && !hasCaFile ? "http" : "https"}://${address}${/:\d+$/.test(address) ? "" : ":50051"}`;
}
