import type { Platform } from "./contract.js";

function needsNode(what: string, instead: string): () => never {
  return () => {
    throw new TypeError(`${what} needs Node; here, ${instead}`);
  };
}

const download = needsNode("saving to a local path", "use readBytes, stream or downloadArchive");

export const platform: Platform = {
  uploadOptions: {},
  fetch: (input, init) => fetch(input, init),
  grpcChannel: needsNode("gRPC", "give the server's HTTP port as httpUrl"),
  absolutePath: needsNode("a relative host path", "give an absolute one"),
  openSource: needsNode("reading a local path", "give the data to write or uploadArchive"),
  openBuild: needsNode("building from a directory", "give { dockerfile, context }"),
  isPipe: download,
  saveFile: download,
  saveDirectory: download,
  startServer: needsNode("a private server", "give a running server's HTTP port as httpUrl"),
};
