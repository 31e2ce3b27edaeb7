// Packs and unpacks against a stand-in for the server, which can send any archive and shows what it was sent.
// The argument is a list of jobs, and the output has each one's error, or null.
import { readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:http2";
import type { AddressInfo } from "node:net";

import { connectNodeAdapter } from "@connectrpc/connect-node";
import { Client, FileService, FileType, SandboxService } from "sandkeeper";

interface Job {
  op: "download" | "upload" | "build";
  archive: string;
  directory: string;
  exclude?: string;
}

let job: Job;

async function save(requests: AsyncIterable<{ message: { value?: unknown } }>) {
  const pieces = [];
  for await (const { message } of requests) if (message.value instanceof Uint8Array) pieces.push(message.value);
  writeFileSync(job.archive, Buffer.concat(pieces));
  return {};
}

const server = createServer(
  connectNodeAdapter({
    routes(router) {
      router.service(SandboxService, {
        getSandbox: () => ({ sandbox: {} }),
        uploadBuildContext: save,
        async *buildSnapshot() {
          yield { message: { case: "snapshot" as const, value: {} } };
        },
      });
      router.service(FileService, {
        statFile: () => ({ file: { type: FileType.DIRECTORY } }),
        uploadArchive: save,
        async *downloadArchive() {
          yield { message: { case: "data" as const, value: readFileSync(job.archive) } };
        },
      });
    },
  }),
);
await new Promise<void>((resolve) => server.listen(0, "127.0.0.1", resolve));
const client = new Client({ address: `127.0.0.1:${(server.address() as AddressInfo).port}` });
const { files } = await client.getSandbox("any");
const errors = [];
for (job of JSON.parse(process.argv[2]) as Job[]) {
  const ops = {
    download: () => files.download(".", job.directory),
    upload: () => files.upload(job.directory, ".", { exclude: job.exclude }),
    build: () => client.build(job.directory),
  };
  errors.push(
    await ops[job.op]().then(
      () => null,
      (error) => error.reason || error.code || String(error),
    ),
  );
}
console.log(JSON.stringify(errors));
client.close();
server.close();
