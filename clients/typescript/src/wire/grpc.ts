// gRPC, which needs Node's HTTP/2.
import { readFileSync } from "node:fs";
import { connect, isIPv4 } from "node:net";

import type { Interceptor } from "@connectrpc/connect";
import { createGrpcTransport, Http2SessionManager } from "@connectrpc/connect-node";

import type { Channel } from "./connection.js";

export function grpcChannel(address: string, caFile: string | undefined, interceptors: Interceptor[]): Channel {
  const socketPath = /^unix:(?:\/\/)?(.+)/.exec(address)?.[1];
  const baseUrl = socketPath ? "http://localhost" : urlOf(address, Boolean(caFile));
  const sessionManager = new Http2SessionManager(
    baseUrl,
    { pingIntervalMs: 30_000, pingTimeoutMs: 20_000 },
    socketPath ? { createConnection: () => connect(socketPath) } : { ca: caFile ? readFileSync(caFile) : undefined },
  );
  return {
    address: socketPath ? address : baseUrl,
    transport: createGrpcTransport({ baseUrl, sessionManager, interceptors }),
    close: () => sessionManager.abort(),
  };
}

function urlOf(address: string, hasCaFile: boolean): string {
  if (/^https?:\/\//i.test(address)) return address;
  const host = new URL(`http://${address}`).hostname;
  const loopback = host === "localhost" || host === "[::1]" || (isIPv4(host) && host.startsWith("127."));
  return `${loopback && !hasCaFile ? "http" : "https"}://${address}${/:\d+$/.test(address) ? "" : ":50051"}`;
}
