import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import * as fs from "node:fs";
import { join } from "node:path";
import { PassThrough } from "node:stream";
import { after, before, describe, it } from "node:test";

import { create } from "@bufbuild/protobuf";
import {
  DeadlineExceededError,
  EditAmbiguousError,
  FileNotFoundError,
  IsDirectoryError,
  NotFoundError,
  type SandboxHandle,
  WriteFileRequestSchema,
} from "sandkeeper";

import { all, client, eventually, failing, stalling } from "./connection.js";

describe("files", () => {
  let box: SandboxHandle;
  before(async () => (box = await client.sandbox()));
  after(() => box.destroy());

  it("writes and reads under any name", async () => {
    const path = "a dir/c++ & 100%?#é.txt";
    const written = await box.files.write(path, "\ufeffone\r\n", { mode: 0o751 });
    assert.deepEqual(
      [written.path, written.type, written.size, written.mode],
      [`/workspace/${path}`, "file", 8, 0o751],
    );
    assert.ok(written.modifyTime instanceof Date);
    assert.equal(await box.files.readText(path), "\ufeffone\r\n");
    assert.deepEqual([...(await box.files.readBytes(path, { offset: 3, length: 2 }))], [111, 110]);
    assert.equal((await box.files.readBytes(path, { length: 0 })).length, 0);
    assert.equal((await box.files.write("empty", "")).size, 0);
    await box.files.write("latin", Uint8Array.of(0xe9));
    await assert.rejects(box.files.readText("latin"), TypeError);
    assert.equal(await box.files.readText("latin", { encoding: "latin1" }), "é");
  });

  it("moves a large file both ways, and reports progress", async () => {
    const data = randomBytes(9 << 20);
    let moved = 0;
    await box.files.write("large", data, { onProgress: (bytes) => (moved = bytes) });
    assert.equal(moved, data.length);
    assert.ok(data.equals(Buffer.concat(await all(box.files.stream("large")))));
    // What is left unread must not keep the process from exiting.
    for await (const _ of box.files.stream("large")) break;
  });

  it("makes many large calls at once", async () => {
    const data = new Uint8Array(300_000);
    const { signal } = new AbortController();
    const writes = Array.from({ length: 80 }, (_, number) => box.files.write(`many/${number}`, data, { signal }));
    assert.ok((await Promise.all(writes)).every(({ size }) => size === data.length));
  });

  it("throws typed errors, also when a large upload is refused at its start", async () => {
    await assert.rejects(
      box.files.readText("absent"),
      (error) => error instanceof FileNotFoundError && error instanceof NotFoundError,
    );
    await assert.rejects(box.files.write("/tmp", new Uint8Array(32 << 20)), IsDirectoryError);
    await assert.rejects(box.files.write("/tmp", stalling()), IsDirectoryError);
    await assert.rejects(box.files.asUser("no-such-user").stat("."), /user/);
  });

  it("commits no upload whose source fails, stalls or is aborted", async () => {
    const failure = new Error("the source broke");
    await box.files.write("kept", "old");
    await assert.rejects(box.files.write("kept", failing(failure)), failure);
    await assert.rejects(box.files.write("kept", stalling(), { deadlineMs: 300 }), DeadlineExceededError);
    await assert.rejects(box.files.write("kept", stalling(), { signal: AbortSignal.timeout(100) }), {
      name: "TimeoutError",
    });
    await assert.rejects(box.files.write("kept", [1, 2] as never), /must be text or bytes/);
    await assert.rejects(box.files.write("kept", {} as never), /data must be text/);
    assert.equal(await box.files.readText("kept"), "old");
  });

  it("closes a stalled stream when its call ends, however it ends", async () => {
    const [refused, unread] = [new PassThrough(), new PassThrough()];
    let cancelled = false;
    const late = new ReadableStream({ cancel: () => void (cancelled = true) });
    for (const stream of [refused, unread]) stream.write("ab");
    // The timer of this deadline must not keep the process from exiting.
    await assert.rejects(box.files.write("/tmp", refused, { deadlineMs: 3_600_000 }), IsDirectoryError);
    // This one must not pass before the call has begun to read, even on a busy host.
    await assert.rejects(box.files.write("late", late, { deadlineMs: 5000 }), DeadlineExceededError);
    await box.exec(["head", "-c2"], { stdin: unread });
    await eventually(async () => refused.destroyed && cancelled && unread.destroyed);
  });

  it("writes the same bytes wherever text is cut into pieces", async () => {
    const text = "a😀😀é\ud83d";
    for (let place = 0; place <= text.length; place++) {
      await box.files.write("cut", [text.slice(0, place), "", text.slice(place), Uint8Array.of(33), "\ud83d"]);
      assert.equal(await box.files.readText("cut"), "a😀😀é\ufffd!\ufffd");
    }
  });

  it("refuses a mode that is text", async () => {
    await assert.rejects(box.files.write("script", "", { mode: "755" as never }), /0o755/);
    await assert.rejects(box.files.mkdir("bin", { mode: "755" as never }), /0o755/);
  });

  it("uploads through the bare stub, but only with a commit", async () => {
    async function* requests(path: string, commit: boolean) {
      yield create(WriteFileRequestSchema, { message: { case: "header", value: { sandboxId: box.id, path } } });
      yield { message: { case: "data" as const, value: Uint8Array.of(1, 2) } };
      if (commit) yield { message: { case: "commit" as const, value: {} } };
    }
    assert.equal((await client.files.writeFile(requests("stub", true))).file?.size, 2n);
    await assert.rejects(client.files.writeFile(requests("uncommitted", false)));
    assert.equal(await box.files.exists("uncommitted"), false);
  });

  it("lists, edits, searches, moves and removes", async () => {
    await box.files.write("src/lib/app.py", "a = 1\nb = 1\n");
    await box.files.mkdir("src/empty", { mode: 0o700 });
    const names = async (options = {}) => (await box.files.list("src", options)).map((entry) => entry.name);
    assert.deepEqual(await names({ depth: 2 }), ["empty", "lib", "app.py"]);
    assert.deepEqual(await names({ maxResults: 1 }), ["empty"]);
    await assert.rejects(box.files.edit("src/lib/app.py", { oldText: "1", newText: "2" }), EditAmbiguousError);
    const edits = [
      { oldText: "1", newText: "2", replaceAll: true },
      { oldText: "b", newText: "c" },
    ];
    assert.equal((await box.files.edit("src/lib/app.py", edits)).replacements, 3);
    const { matches } = await box.files.search("^C", { path: "src", glob: "*.py", ignoreCase: true });
    assert.deepEqual(matches, [{ path: "/workspace/src/lib/app.py", lineNumber: 2, line: "c = 2" }]);
    assert.equal((await box.files.move("src/lib", "src/moved")).type, "directory");
    await box.files.remove("src/moved", { recursive: true });
    assert.deepEqual(await names(), ["empty"]);
  });

  it("watches from the moment that the promise resolves", async () => {
    await box.files.mkdir("watched");
    await using changes = await box.files.watch("watched");
    await box.files.mkdir("watched/new");
    assert.deepEqual((await changes.next()).value, { path: "/workspace/watched/new", kind: "created" });
  });

  it("copies a directory both ways, without what is excluded", async () => {
    const [source, target] = [fs.mkdtempSync("source-"), fs.mkdtempSync("target-")];
    const long = `${"d".repeat(200)}/${"é".repeat(100)}`;
    for (const name of ["run.sh", "a.pyc", "keep.pyc", "build/x", "...", long]) {
      fs.mkdirSync(join(source, name, ".."), { recursive: true });
      fs.writeFileSync(join(source, name), name, { mode: 0o755 });
    }
    fs.writeFileSync(join(source, "large"), randomBytes(1_000_001));
    fs.writeFileSync(join(source, "empty"), "");
    fs.utimesSync(join(source, "run.sh"), 1e9, 1e9);
    fs.symlinkSync("/usr/bin/python3", join(source, "python"));
    await box.files.upload(source, "copy", { exclude: ["*.pyc", "!keep.pyc", "/build/"] });
    await box.exec("ln copy/run.sh copy/hard; mkfifo copy/fifo; chmod u+s copy/run.sh", { check: true });
    await box.files.download("copy", target);

    assert.deepEqual(fs.readdirSync(target), [
      "...",
      "d".repeat(200),
      "empty",
      "hard",
      "keep.pyc",
      "large",
      "python",
      "run.sh",
    ]);
    for (const name of ["run.sh", "large", "empty", long]) {
      assert.ok(fs.readFileSync(join(target, name)).equals(fs.readFileSync(join(source, name))));
    }
    assert.equal(fs.readlinkSync(join(target, "python")), "/usr/bin/python3");
    const { mode, mtimeMs } = fs.statSync(join(target, "run.sh"));
    assert.deepEqual([mode & 0o7700, mtimeMs], [0o700, 1e12]);
  });

  it("copies one file through a symlink, and keeps the old one's mode", async () => {
    const directory = fs.mkdtempSync("one-");
    const [file, link] = [join(directory, "file"), join(directory, "link")];
    fs.writeFileSync(file, "local", { mode: 0o600 });
    fs.symlinkSync("file", link);
    await box.files.upload(link, "one");
    assert.equal((await box.exec("stat -c %a one; chmod 644 one; echo ' and remote' >> one")).stdout, "600\n");
    await box.files.download("one", link);
    assert.deepEqual([fs.readFileSync(file, "utf8"), fs.statSync(file).mode & 0o777], ["local and remote\n", 0o600]);
    assert.deepEqual(fs.readdirSync(directory), ["file", "link"]);
    await assert.rejects(box.files.upload(join(directory, "absent"), "x"), { code: "ENOENT" });
  });

  it("stops unpacking when the call is aborted", async () => {
    await box.exec("mkdir numbered && (cd numbered && touch {1..500})", { check: true });
    const [target, caller] = [fs.mkdtempSync("many-"), new AbortController()];
    const watcher = fs.watch(target, (_, name) => /^\d+$/.test(name!) && caller.abort());
    const downloading = box.files.download("numbered", target, { signal: caller.signal });
    await assert.rejects(downloading, { name: "AbortError" }).finally(() => watcher.close());
    assert.ok(fs.readdirSync(target).length < 500);
  });

  it("refuses a name that is not UTF-8, and uploads nothing", async () => {
    const source = fs.mkdtempSync("latin-");
    fs.writeFileSync(join(source, "a"), "");
    fs.writeFileSync(Buffer.from(`${source}/caf\xe9`, "latin1"), "");
    await assert.rejects(box.files.upload(source, "refused"), /is not UTF-8/);
    assert.equal(await box.files.exists("refused/a"), false);
  });

  it("takes an archive as a stream or a path", async () => {
    await box.files.write("packed/file", "inside");
    await box.files.uploadArchive(box.files.downloadArchive("packed"), "piped");
    await fs.promises.writeFile("packed.tar", box.files.downloadArchive("piped"));
    assert.ok((await box.files.uploadArchive("packed.tar", "unpacked")) >= 1);
    assert.equal(await box.files.readText("unpacked/file"), "inside");
  });
});
