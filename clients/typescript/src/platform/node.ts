import { homedir } from "node:os";
import { isAbsolute, sep } from "node:path";

import { startServer } from "../local/server.js";
import { openBuild, openSource } from "../local/sources.js";
import { saveDirectory, saveFile } from "../local/staging.js";
import { grpcChannel } from "../wire/grpc.js";
import type { Platform } from "./contract.js";

export const platform: Platform = {
  // With any other values, Node keeps a copy of a whole upload in memory in case of a redirect.
  fetchOptions: { redirect: "error", window: null },
  grpcChannel,
  absolutePath(path) {
    const expanded = path.replace(/^~(?=\/|$)/, homedir);
    // Not `resolve`, which would drop a link together with the `..` after it.
    const parts = (isAbsolute(expanded) ? expanded : process.cwd() + sep + expanded).split(sep);
    return sep + parts.filter((part) => part && part !== ".").join(sep);
  },
  openSource,
  openBuild,
  saveFile,
  saveDirectory,
  startServer,
};
