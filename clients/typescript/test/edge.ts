// A job for runtimes that have no Node module. It is bundled, and run in workerd and in Chromium.
import { Client, FileNotFoundError } from "sandkeeper";

export async function job(httpUrl: string, apiKey: string): Promise<unknown[]> {
  await using client = new Client({ httpUrl, apiKey });
  await using box = await client.sandbox();
  await using changes = await box.files.watch();
  await box.files.mkdir("in");
  await box.files.write("in/large", new Blob([new Uint8Array(3 << 20)]).stream());
  await box.files.uploadArchive(box.files.downloadArchive("in"), "copy");
  let streamed = "";
  for await (const piece of box.stream("wc -c - < copy/large; cat", { stdin: ["hé", "llo"] })) streamed += piece.text;
  return [
    streamed,
    (await changes.next()).value?.kind,
    await box.files.readText("absent").catch((error) => error instanceof FileNotFoundError),
    await box.exec("sleep 999", { deadlineMs: 300 }).catch((error) => error.reason),
    await box.files.download("in", "out").catch((error) => error.message),
  ];
}
