import { homedir } from "node:os";
import { isAbsolute, sep } from "node:path";

import { startServer } from "../local/server.js";
import { openBuild, openSource } from "../local/sources.js";
import { isPipe, saveDirectory, saveFile } from "../local/staging.js";
import { grpcChannel } from "../wire/grpc.js";
import type { Platform } from "./contract.js";

interface Dispatcher {
  dispatch(request: object, handler: unknown): boolean;
}

// Node's `fetch` is undici, which keeps its connections here, and with them any proxy that the program has set.
const GLOBAL_DISPATCHER = Symbol.for("undici.globalDispatcher.1");

/** undici gives up on an answer that has not begun in five minutes, but a cell or an image's pull can take longer. */
const patientDispatcher: Dispatcher = {
  dispatch(request, handler) {
    const usual: Dispatcher = Reflect.get(globalThis, GLOBAL_DISPATCHER);
    return usual.dispatch({ ...request, headersTimeout: 0 }, handler);
  },
};

export const platform: Platform = {
  // With any other values, Node keeps a copy of a whole upload in memory in case of a redirect.
  uploadOptions: { redirect: "error", window: null },
  fetch: (input, init) => fetch(input, { ...init, dispatcher: patientDispatcher } as RequestInit),
  grpcChannel,
  absolutePath(path) {
    const expanded = path.replace(/^~(?=\/|$)/, homedir);
    // Not `resolve`, which would drop a link together with the `..` after it.
    const parts = (isAbsolute(expanded) ? expanded : process.cwd() + sep + expanded).split(sep);
    return sep + parts.filter((part) => part && part !== ".").join(sep);
  },
  openSource,
  openBuild,
  isPipe,
  saveFile,
  saveDirectory,
  startServer,
};
