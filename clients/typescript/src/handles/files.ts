import { platform } from "#platform";

import { FileNotFoundError, NotDirectoryError } from "../errors/reasons.js";
import * as pb from "../gen/sandkeeper/v1/file_service_pb.js";
import type { EditResult, FileEntry, SearchResult, WatchedChange } from "../records.js";
import { type Caller, type CallOptions, ignoring } from "../wire/caller.js";
import { acceptData, concatenate, type Data } from "../wire/data.js";
import { plain } from "../wire/decoding.js";
import { fileMode, flag, int64, newId, refuseUnknown, text, texts } from "../wire/encoding.js";
import { Stream } from "./streams.js";
import type { Target } from "./target.js";
import * as transfers from "./transfers.js";

export interface ReadOptions extends CallOptions {
  offset?: number;
  /** The most bytes to read. */
  length?: number;
}

export interface TransferOptions extends CallOptions {
  /** Called with the number of bytes that have moved so far. */
  onProgress?: (bytes: number) => void;
}

/** Unless `replaceAll` is set, `oldText` must occur exactly once. */
export interface TextEdit {
  oldText: string;
  newText: string;
  replaceAll?: boolean;
}

export interface SearchOptions extends CallOptions {
  /** The directory to search, or one file. */
  path?: string;
  /** Only what matches this, such as `*.py`. */
  glob?: string;
  /** Globs for files and whole directories to leave out. */
  exclude?: string | readonly string[];
  /** The pattern is plain text. */
  literal?: boolean;
  ignoreCase?: boolean;
  /** 1,000 by default. */
  maxResults?: number;
}

const rpc = pb.FileService.method;
const DIRECTORY_PAGE_SIZE = 10_000;

/** A sandbox's files. Relative paths begin at its workdir. */
export class Files {
  readonly #target: Target;
  readonly #user: string;

  /** @internal */
  constructor(target: Target, user = "") {
    this.#target = target;
    this.#user = user;
  }

  /** The same files with another user's permissions. */
  asUser(user: string): Files {
    return new Files(this.#target, text("user", user));
  }

  /** Line endings are left as they are. Bytes that are not valid in `encoding`, by default UTF-8, are an error. */
  async readText(path: string, { encoding, ...rest }: CallOptions & { encoding?: string } = {}): Promise<string> {
    return new TextDecoder(encoding ?? "utf-8", { fatal: true, ignoreBOM: true }).decode(
      await this.readBytes(path, rest),
    );
  }

  async readBytes(path: string, { offset, length, ...rest }: ReadOptions = {}): Promise<Uint8Array> {
    const caller = this.#target.caller(rest);
    return caller.retrying(async () => {
      const pieces = [];
      for await (const piece of this.#read(caller, path, offset, length)) pieces.push(piece);
      return concatenate(pieces);
    });
  }

  /** The file in pieces. A lost connection is an error: resuming could join two versions of it. */
  stream(path: string, { offset, length, ...rest }: ReadOptions = {}): Stream<Uint8Array> {
    return new Stream(this.#target.caller(rest), (caller) => this.#read(caller, path, offset, length));
  }

  /** Creates or replaces a file atomically, and creates its parent directories. */
  async write(path: string, data: Data, options: TransferOptions & { mode?: number } = {}): Promise<FileEntry> {
    const { mode, onProgress, ...rest } = options;
    acceptData("data", data);
    const header = { ...this.#address(path), mode: fileMode(mode) };
    const { file } = await transfers.sendFile(this.#target.caller(rest), header, transfers.payloadOf(data), onProgress);
    return plain(pb.FileInfoSchema, file);
  }

  async stat(path: string, options: CallOptions & { followSymlinks?: boolean } = {}): Promise<FileEntry> {
    const { followSymlinks = true, ...rest } = options;
    const { file } = await this.#target.caller(rest).call(rpc.statFile, { ...this.#address(path), followSymlinks });
    return plain(pb.FileInfoSchema, file);
  }

  async exists(path: string, options?: CallOptions): Promise<boolean> {
    return Boolean(await this.stat(path, options).catch(ignoring(FileNotFoundError, NotDirectoryError)));
  }

  /** A directory's entries by name, to `depth` levels. Each directory comes just before its own. */
  async list(path = ".", options: CallOptions & { depth?: number; maxResults?: number } = {}): Promise<FileEntry[]> {
    const { depth, maxResults, ...rest } = options;
    const most = maxResults || Infinity;
    const request = { ...this.#address(path), depth, pageSize: Math.min(most, DIRECTORY_PAGE_SIZE) };
    if (most < 0) throw new RangeError(`maxResults must not be negative, and is ${most}`);
    const entries = [];
    for await (const page of this.#target.caller(rest).pages(rpc.listDirectory, request)) {
      if (entries.push(...page.entries.map((entry) => plain(pb.FileInfoSchema, entry))) >= most) break;
    }
    return entries.slice(0, most);
  }

  /** Replaces exact text. Of several edits, it makes all or none. */
  async edit(path: string, edits: TextEdit | readonly TextEdit[], options?: CallOptions): Promise<EditResult> {
    const checked = [edits].flat().map(({ oldText, newText, replaceAll, ...unknown }) => {
      const edit = { oldText: text("oldText", oldText), newText: text("newText", newText) };
      refuseUnknown(unknown);
      return { ...edit, replaceAll: flag("replaceAll", replaceAll) };
    });
    const request = { ...this.#address(path), editId: newId(), edits: checked };
    return plain(pb.EditFileResponseSchema, await this.#target.caller(options).call(rpc.editFile, request));
  }

  /** The lines that match a regular expression in Python's syntax or, with no pattern, the names that match `glob`. */
  async search(pattern: string, options: SearchOptions = {}): Promise<SearchResult> {
    const { path = ".", glob, exclude, literal, ignoreCase, maxResults, ...rest } = options;
    const query = { pattern: text("pattern", pattern), glob, exclude: texts("exclude", exclude), literal, ignoreCase };
    const request = { ...this.#address(path), ...query, maxResults };
    return plain(pb.SearchFilesResponseSchema, await this.#target.caller(rest).call(rpc.searchFiles, request));
  }

  /**
   * The changes in a directory, from when the promise resolves until the directory goes. Where some were missed,
   * as after a lost connection, there is one of the kind `overflow`.
   */
  async watch(path = ".", options: CallOptions & { recursive?: boolean } = {}): Promise<Stream<WatchedChange>> {
    const { recursive, ...rest } = options;
    const request = { ...this.#address(path), recursive };
    return new Stream<WatchedChange>(this.#target.caller(rest), async function* (caller) {
      let hasBegun = false;
      for await (const { message } of caller.stream(rpc.watchFiles, request)) {
        if (message.case === "change") yield plain(pb.FileChangeSchema, message.value);
        if (message.case !== "ready" && message.case !== "overflow") continue;
        yield hasBegun ? { path, kind: "overflow" } : undefined;
        hasBegun = true;
      }
    }).begun();
  }

  /** Creates a directory and its parents. One that exists is no error. */
  async mkdir(path: string, { mode, ...rest }: CallOptions & { mode?: number } = {}): Promise<FileEntry> {
    const request = { ...this.#address(path), mode: fileMode(mode) };
    const { file } = await this.#target.caller(rest).call(rpc.makeDirectory, request);
    return plain(pb.FileInfoSchema, file);
  }

  async move(
    source: string,
    destination: string,
    options: CallOptions & { overwrite?: boolean } = {},
  ): Promise<FileEntry> {
    const { overwrite, ...rest } = options;
    const paths = { source: text("source", source), destination: text("destination", destination) };
    const request = {
      sandboxId: this.#target.sandboxId,
      user: this.#user,
      ...paths,
      overwrite: flag("overwrite", overwrite),
    };
    return plain(pb.FileInfoSchema, (await this.#target.caller(rest).callOnce(rpc.moveFile, request)).file);
  }

  async remove(path: string, { recursive, ...rest }: CallOptions & { recursive?: boolean } = {}): Promise<void> {
    const request = { ...this.#address(path), recursive: flag("recursive", recursive) };
    await this.#target.caller(rest).callOnce(rpc.removeFile, request);
  }

  /**
   * Copies a local file to `path`, or a local directory's contents into the directory `path`. `exclude` has
   * patterns as in .gitignore, such as `node_modules`, `*.pyc` or `/build/`, or is such a file's text.
   */
  async upload(
    source: string,
    path: string,
    options: TransferOptions & { exclude?: string | readonly string[] } = {},
  ): Promise<void> {
    const { exclude, onProgress, ...rest } = options;
    const [caller, address] = [this.#target.caller(rest), this.#address(path)];
    const local = await platform.openSource(source, texts("exclude", exclude));
    if (local.kind === "directory")
      await transfers.sendArchive(caller, address, transfers.payloadFrom(local), onProgress);
    else await transfers.sendFile(caller, { ...address, mode: local.mode }, transfers.payloadFrom(local), onProgress);
  }

  /**
   * Copies a file to the local `target`, or a directory's contents into the directory `target`. Nothing is written
   * outside `target`, whatever the sandbox sends, and a broken transfer changes no file.
   */
  async download(path: string, target: string, { onProgress, ...rest }: TransferOptions = {}): Promise<void> {
    const [caller, address] = [this.#target.caller(rest), this.#address(path)];
    const { type, mode } = (await caller.call(rpc.statFile, { ...address, followSymlinks: true })).file!;
    const checkpoint = () => caller.throwIfEnded();
    const attempt = () =>
      type === pb.FileType.DIRECTORY
        ? platform.saveDirectory(
            transfers.counted(transfers.receiveArchive(caller, address), onProgress),
            target,
            checkpoint,
          )
        : platform.saveFile(transfers.counted(transfers.receiveFile(caller, address), onProgress), target, mode);
    // A second attempt would repeat the bytes that a pipe's reader already has.
    await ((await platform.isPipe(target)) ? attempt() : caller.retrying(attempt));
  }

  /** Unpacks a tar archive into a directory, and returns the number of entries. A string is a local file's path. */
  async uploadArchive(tar: Data, path = ".", { onProgress, ...rest }: TransferOptions = {}): Promise<number> {
    acceptData("tar", tar);
    const caller = this.#target.caller(rest);
    const payload =
      typeof tar === "string" ? transfers.payloadFrom(await platform.openSource(tar, [])) : transfers.payloadOf(tar);
    return Number((await transfers.sendArchive(caller, this.#address(path), payload, onProgress)).entryCount);
  }

  /** A directory's contents, or one file, as a tar archive. The sandbox made it: do not trust it. */
  downloadArchive(path = ".", options?: CallOptions): Stream<Uint8Array> {
    return new Stream(this.#target.caller(options), (caller) => transfers.receiveArchive(caller, this.#address(path)));
  }

  #address(path: string) {
    return { sandboxId: this.#target.sandboxId, path: text("path", path), user: this.#user };
  }

  async *#read(caller: Caller, path: string, offset?: number, length?: number): AsyncGenerator<Uint8Array, void> {
    // To the server, a length of zero is no limit.
    if (length === 0) return;
    yield* transfers.receiveFile(caller, {
      ...this.#address(path),
      offset: int64("offset", offset),
      length: int64("length", length),
    });
  }
}
