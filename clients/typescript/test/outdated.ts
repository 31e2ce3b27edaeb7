// Tries what the first release's server lacks, and prints how each attempt ends.
// tests/integration/sdks/test_released_server.py runs it against that server.
import { bearerCredential, Client } from "sandkeeper";

await using client = new Client();
await using quiet = new Client({ noWake: true });
const box = await client.createSandbox({ sandboxId: "box", sudo: false });
const watched = await quiet.getSandbox(box.id);
await box.exec("touch plain", { cleanEnv: false });
await box.files.list(".", { depth: 1 });

const credentials = [bearerCredential("api.invalid", "made-up")];
for (const attempt of [
  () => client.sandbox({ mounts: [{ volumeId: "cache", path: "/cache", readOnly: true }] }),
  () => client.createSandbox({ sudo: true }),
  () => client.runOnce("true", { credentials }),
  () => box.update({ credentials }),
  () => client.runOnce("touch ran", { cleanEnv: true }),
  () => box.exec("touch ran", { cleanEnv: true }),
  () => box.stream("touch ran", { cleanEnv: true }).next(),
  () => box.spawn("touch ran", { cleanEnv: true }),
  () => box.spawn("touch ran", { service: true }),
  () => box.files.list(".", { depth: 2 }),
  () => watched.files.stat("plain"),
  () => watched.files.readBytes("plain"),
  () => box.fork(),
]) {
  try {
    await attempt();
    console.log("not refused");
  } catch (error) {
    console.log((error as Error).name === "ServerOutdatedError" ? "outdated:" : "not refused:", String(error));
  }
}
