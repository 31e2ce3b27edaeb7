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
  /** What `fetch` needs to send a body of any size. */
  uploadOptions: RequestInit;
  /** The global `fetch`, made to wait for an answer for as long as the call's deadline allows. */
  fetch: typeof fetch;
  grpcChannel(address: string, caFile: string | undefined, interceptors: Interceptor[]): Channel;
  absolutePath(path: string): string;
  openSource(path: string, exclude: readonly string[]): Promise<Source>;
  openBuild(directory: string, dockerfile: string | undefined): Promise<{ dockerfile: string; context: Source }>;
  /** Whether what is written there cannot be taken back, as with a pipe or a terminal. */
  isPipe(path: string): Promise<boolean>;
  saveFile(pieces: AsyncIterable<Uint8Array>, target: string, mode: number): Promise<void>;
  /** `checkpoint` is called often while it unpacks, and stops that by throwing. */
  saveDirectory(archive: AsyncIterable<Uint8Array>, target: string, checkpoint: () => void): Promise<void>;
  startServer(settings: ServerSettings): Promise<PrivateServer>;
}
