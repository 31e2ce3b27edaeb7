// Calls the server through connect-web, on fetch alone, in each encoding, and prints what it saw.
import { createClient } from "@connectrpc/connect";
import { createConnectTransport } from "@connectrpc/connect-web";
import { errorDetails, SessionService } from "sandkeeper";

const [baseUrl, sandboxId] = process.argv.slice(2);
for (const useBinaryFormat of [false, true]) {
  const sessions = createClient(SessionService, createConnectTransport({ baseUrl, useBinaryFormat }));
  const command = { script: "printf héllo; exit 3" };

  const { stdout, result } = await sessions.exec({ sandboxId, command }, { timeoutMs: 60_000 });
  console.log(stdout.text, result.exitCode);

  for await (const { message } of sessions.streamExec({ sandboxId, command })) {
    if (message.case === "result") console.log(message.value.exitCode);
  }

  await sessions.exec({ sandboxId: "none", command }).catch((error) => console.log(errorDetails(error).reason));
}
