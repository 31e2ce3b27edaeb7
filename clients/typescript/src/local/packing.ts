// A local directory as a lazy tar archive.
import { isUtf8 } from "node:buffer";
import { createReadStream, type Stats } from "node:fs";
import { lstat, readdir, readlink } from "node:fs/promises";
import { join } from "node:path";
import { Readable, type Writable } from "node:stream";
import { pipeline } from "node:stream/promises";

import tar from "tar-stream";

import { CHUNK_BYTES } from "../wire/data.js";
import type { Exclusions } from "./ignoring.js";

interface Entry {
  name: string;
  status: Stats;
}

/** Symlinks stay links. Sockets and devices are left out. */
export async function* pack(directory: string, exclusions: Exclusions): AsyncGenerator<Uint8Array, void> {
  const archive = tar.pack();
  addAll(archive, directory, exclusions).then(
    () => archive.finalize(),
    (error) => archive.destroy(error),
  );
  // Headers and small files are joined, since each piece becomes a message.
  let pending: Uint8Array[] = [];
  let size = 0;
  for await (const block of archive as AsyncIterable<Uint8Array>) {
    pending.push(block);
    if ((size += block.length) < CHUNK_BYTES) continue;
    yield Buffer.concat(pending);
    [pending, size] = [[], 0];
  }
  yield Buffer.concat(pending);
}

async function addAll(archive: tar.Pack, directory: string, exclusions: Exclusions): Promise<void> {
  for await (const { name, status } of walk(directory, "", exclusions)) {
    const path = join(directory, name);
    const header = { name, mode: status.mode & 0o777, mtime: status.mtime };
    await new Promise<void>((resolve, reject) => {
      const done = (error?: Error | null) => (error ? reject(error) : resolve());
      const add = (more: Partial<tar.Header>) => archive.entry({ ...header, ...more }, done).on("error", reject);
      if (status.isDirectory()) add({ type: "directory" });
      else if (status.isSymbolicLink())
        readlink(path)
          .then((linkname) => add({ type: "symlink", linkname }))
          .catch(reject);
      else
        pipeline(Readable.from(contents(path, status.size)), add({ size: status.size }) as unknown as Writable).catch(
          reject,
        );
    });
  }
}

/** Exactly `size` bytes, which the header has promised. */
async function* contents(path: string, size: number): AsyncGenerator<Uint8Array, void> {
  if (!size) return;
  const file = createReadStream(path, { end: size - 1, highWaterMark: CHUNK_BYTES });
  yield* file;
  if (file.bytesRead < size) throw new Error(`${path} shrank while it was being read; try again`);
}

/** Parents come first. An excluded directory is taken only if something in it is. */
async function* walk(root: string, prefix: string, exclusions: Exclusions): AsyncGenerator<Entry, void> {
  for (const bytes of (await readdir(join(root, prefix), "buffer")).sort(Buffer.compare)) {
    const name = prefix + bytes.toString();
    if (!isUtf8(bytes)) {
      if (exclusions.excludes(name, false)) continue;
      throw new Error(`the name of ${join(root, name)} is not UTF-8; rename or exclude it`);
    }
    const status = await lstat(join(root, name));
    const excluded = exclusions.excludes(name, status.isDirectory());
    if (!excluded && (status.isFile() || status.isDirectory() || status.isSymbolicLink())) yield { name, status };
    if (!status.isDirectory() || (excluded && !exclusions.mayIncludeBelow(name))) continue;
    let heldBack = excluded;
    for await (const entry of walk(root, `${name}/`, exclusions)) {
      if (heldBack) yield { name, status };
      heldBack = false;
      yield entry;
    }
  }
}
