// What only Node can do. `#platform` is node.ts or web.ts, by the conditions in package.json, so that a bundle
// for another runtime holds no Node module.
import type { Interceptor } from "@connectrpc/connect";

import type { Channel } from "../wire/connection.js";

/** Something local to upload. */
export interface Source {
  kind: "directory" | "file" | "pipe";
  mode?: number;
  /** A directory comes as a tar archive. A pipe can be read only once. */
  read(): AsyncIterable<Uint8Array>;
}

export interface PrivateServer {
  address: string;
  /** Resolves once it has destroyed its sandboxes and exited. */
  stop(): Promise<void>;
}

/** A server's settings, by their names in docs/operations.md. */
export type ServerSettings = Record<string, string | number | boolean | readonly string[]>;

export interface Platform {
  /** How to keep `fetch` from following redirects. */
  fetchOptions: RequestInit;
  grpcChannel(address: string, caFile: string | undefined, interceptors: Interceptor[]): Channel;
  absolutePath(path: string): string;
  openSource(path: string, exclude: readonly string[]): Promise<Source>;
  openBuild(directory: string, dockerfile: string | undefined): Promise<{ dockerfile: string; context: Source }>;
  saveFile(pieces: AsyncIterable<Uint8Array>, target: string, mode: number): Promise<void>;
  saveDirectory(archive: AsyncIterable<Uint8Array>, target: string): Promise<void>;
  startServer(settings: ServerSettings): Promise<PrivateServer>;
}
