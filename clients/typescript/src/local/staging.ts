// Downloads are received in full, beside their target, before the target changes.
import { chmod, mkdir, open, realpath, rename, rm, stat, unlink, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";

import { CHUNK_BYTES } from "../wire/data.js";
import { newId } from "../wire/encoding.js";
import { unlessMissing } from "./missing.js";
import { unpack } from "./unpacking.js";

export async function isPipe(path: string): Promise<boolean> {
  const status = await unlessMissing(stat(path));
  return Boolean(status && !status.isFile() && !status.isDirectory());
}

/** Replaces the target as a plain write would: through a symlink, and keeping an existing file's mode. */
export async function saveFile(pieces: AsyncIterable<Uint8Array>, target: string, mode: number): Promise<void> {
  const existing = await unlessMissing(stat(target));
  // /dev/null or a pipe must be written to, not replaced. A directory fails here, by its name.
  if (existing && !existing.isFile()) return writeFile(target, pieces);
  const path = existing ? await realpath(target) : target;
  const partial = join(dirname(path), `.sandkeeper-${newId()}`);
  await mkdir(dirname(path), { recursive: true });
  try {
    await writeFile(partial, pieces, { flag: "wx", mode: (existing?.mode ?? mode) & 0o777 });
    if (existing) await chmod(partial, existing.mode & 0o777);
    await rename(partial, path);
  } finally {
    await rm(partial, { force: true });
  }
}

export async function saveDirectory(
  archive: AsyncIterable<Uint8Array>,
  target: string,
  checkpoint: () => void,
): Promise<void> {
  await mkdir(target, { recursive: true });
  const root = await realpath(target);
  const path = join(root, `.sandkeeper-${newId()}`);
  const staged = await open(path, "wx+", 0o600);
  try {
    await unlink(path);
    await writeFile(staged, archive);
    await unpack(staged.createReadStream({ start: 0, highWaterMark: CHUNK_BYTES }), root, checkpoint);
  } finally {
    await staged.close();
  }
}
