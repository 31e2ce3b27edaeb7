// Unpacking an archive that a sandbox made, which may be hostile.
//
// The usual extractors either follow links or refuse the absolute ones that every virtual environment has. Here links
// are made but never followed: each parent of an entry must be a real directory, what is in the entry's place is
// unlinked, and files are created exclusively. No entry can remove a directory, so one that was checked stays one.
import { link, lstat, mkdir, open, symlink, unlink, writeFile } from "node:fs/promises";
import { join } from "node:path";
import type { Readable } from "node:stream";

import tar from "tar-stream";

import { InvalidArchiveError } from "../errors/reasons.js";
import { unlessMissing } from "./missing.js";

const MAX_PATH_LENGTH = 4096;
// Windows reads these as separators, drives or devices, and drops a name's last dots and spaces.
const SPECIAL_ON_WINDOWS = /[\\:]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)/i;

/** Owners, set-id bits, devices and FIFOs are dropped, and the umask applies. */
export async function unpack(archive: Readable, root: string, checkpoint: () => void): Promise<void> {
  const entries = withoutGlobalHeaders(tar.extract());
  const tree = new Tree(root);
  archive.on("error", (error) => entries.destroy(error)).pipe(entries as never);
  // An entry may be large, and a piece of the archive may hold hundreds of entries.
  archive.on("data", () => {
    try {
      checkpoint();
    } catch (error) {
      entries.destroy(error as Error);
    }
  });
  try {
    for await (const entry of entries) {
      checkpoint();
      await tree.add(entry.header, entry as AsyncIterable<Uint8Array>);
      entry.resume();
    }
  } catch (error) {
    checkpoint();
    if (error instanceof InvalidArchiveError || (error instanceof Error && "syscall" in error)) throw error;
    throw new InvalidArchiveError(`the sandbox sent a malformed archive: ${(error as Error).message}`);
  } finally {
    archive.destroy();
  }
}

/**
 * The library copies a global header's records for each later header, so a few megabytes could block the process for
 * minutes. No guest writes one. The library has no option to refuse it, so this takes the field that would hold it.
 */
function withoutGlobalHeaders(entries: tar.Extract): tar.Extract {
  return Object.defineProperty(entries, "_paxGlobal", {
    get: () => null,
    set() {
      throw new Error("it has a global header");
    },
  });
}

class Tree {
  readonly #checked = new Set<string>();

  constructor(private readonly root: string) {}

  async add(header: tar.Header, contents: AsyncIterable<Uint8Array>): Promise<void> {
    // For a size that the library cannot decode, the entry's contents would never end.
    if (!Number.isSafeInteger(header.size)) throw refusal(header.name, "has an impossible size");
    const path = await this.#reach(header.name);
    if (path === this.root) return;
    if (!header.type || Object.keys(header.pax ?? {}).some((key) => key.startsWith("GNU.sparse."))) {
      throw refusal(header.name, "is sparse, or of an unknown type");
    }
    // The library decodes names with loss, after which two files could become one.
    if (`${header.name}${header.linkname}`.includes("\uFFFD")) {
      throw refusal(header.name, "has a name that is not UTF-8, or holds U+FFFD; use downloadArchive");
    }
    const mode = header.mode & 0o777;
    switch (header.type) {
      case "directory":
        if ((await unlessMissing(lstat(path)))?.isDirectory()) return;
        await unlessMissing(unlink(path));
        return mkdir(path, mode | 0o700);
      case "symlink":
        await unlessMissing(unlink(path));
        return symlink(header.linkname ?? "", path);
      case "link": {
        // Some systems follow a symlink that is the source of a hard link.
        const source = await this.#reach(header.linkname ?? "");
        if (source === path || !(await unlessMissing(lstat(source)))?.isFile()) {
          throw refusal(header.name, "is a hard link to something other than a file");
        }
        await unlessMissing(unlink(path));
        return link(source, path);
      }
      case "file":
      case "contiguous-file": {
        await unlessMissing(unlink(path));
        const file = await open(path, "wx", mode);
        try {
          await writeFile(file, contents);
          await file.utimes(header.mtime, header.mtime);
        } finally {
          await file.close();
        }
      }
    }
  }

  /** The local path for a name, once all its parents are real directories. */
  async #reach(name: string): Promise<string> {
    const parts = name.split("/").filter((part) => part && part !== ".");
    const special = process.platform === "win32" && parts.some((part) => SPECIAL_ON_WINDOWS.test(part));
    if (name.startsWith("/") || parts.includes("..") || name.length > MAX_PATH_LENGTH || special) {
      throw refusal(name, "would leave its target");
    }
    let parent = this.root;
    for (const part of parts.slice(0, -1)) {
      parent = join(parent, part);
      if (this.#checked.has(parent)) continue;
      const existing = await unlessMissing(lstat(parent));
      if (!existing) await mkdir(parent);
      else if (!existing.isDirectory()) throw refusal(name, "would be written through a link or a file");
      this.#checked.add(parent);
    }
    return join(this.root, ...parts);
  }
}

function refusal(name: string, why: string): InvalidArchiveError {
  return new InvalidArchiveError(`the archive's entry ${JSON.stringify(name.slice(0, 200))} ${why}`);
}
