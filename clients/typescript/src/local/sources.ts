// Local files and directories to upload.
import { isUtf8 } from "node:buffer";
import { createReadStream } from "node:fs";
import { readFile, stat } from "node:fs/promises";
import { join } from "node:path";

import type { Source } from "../platform/contract.js";
import { CHUNK_BYTES } from "../wire/data.js";
import { unlessMissing } from "./missing.js";
import { asDocker, asGit } from "./ignoring.js";
import { pack } from "./packing.js";

export async function openSource(path: string, exclude: readonly string[]): Promise<Source> {
  const status = await stat(path);
  const exclusions = asGit(exclude);
  if (status.isDirectory()) return { kind: "directory", read: () => pack(path, exclusions) };
  // The file is opened at the first piece, so an upload that is refused before that leaves nothing open.
  async function* read() {
    yield* createReadStream(path, { highWaterMark: CHUNK_BYTES });
  }
  return status.isFile() ? { kind: "file", mode: status.mode & 0o777, read } : { kind: "pipe", read };
}

/** As in Docker, NAME.dockerignore beside the Dockerfile comes before the directory's .dockerignore. */
export async function openBuild(directory: string, given?: string): Promise<{ dockerfile: string; context: Source }> {
  if (!(await stat(directory)).isDirectory()) {
    throw new TypeError(`${directory} is not a directory; name the one that the Dockerfile copies from`);
  }
  const [usual, lowerCase] = [join(directory, "Dockerfile"), join(directory, "dockerfile")];
  const path =
    given ?? (!(await unlessMissing(stat(usual))) && (await unlessMissing(stat(lowerCase))) ? lowerCase : usual);
  const dockerfile = await readFile(path);
  if (!isUtf8(dockerfile)) throw new TypeError(`${path} is not UTF-8`);
  const patterns =
    (await unlessMissing(readFile(`${path}.dockerignore`, "utf8"))) ??
    (await unlessMissing(readFile(join(directory, ".dockerignore"), "utf8")));
  const exclusions = asDocker(patterns ?? "");
  return { dockerfile: dockerfile.toString(), context: { kind: "directory", read: () => pack(directory, exclusions) } };
}
