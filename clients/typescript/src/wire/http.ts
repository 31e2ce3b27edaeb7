// The server's HTTP port, on `fetch` alone. An RPC that streams its request becomes a PUT, since Connect cannot.
import { create, type DescMessage, type MessageInitShape } from "@bufbuild/protobuf";
import { Code, ConnectError, type Interceptor, type Transport } from "@connectrpc/connect";
import { createConnectTransport } from "@connectrpc/connect-web";

import { platform } from "#platform";

import type { UploadBuildContextRequest } from "../gen/sandkeeper/v1/build_pb.js";
import type { UploadArchiveRequest, WriteFileRequest } from "../gen/sandkeeper/v1/file_service_pb.js";
import type { Channel } from "./connection.js";
import { unlessAborted } from "./waiting.js";

type Uploading = AsyncIterator<WriteFileRequest | UploadArchiveRequest | UploadBuildContextRequest, undefined>;

export function httpChannel(url: string, interceptors: Interceptor[], given?: typeof fetch): Channel {
  if (!/^https?:\/\/[^/?#@\s]+(\/[^?#\s]*)?$/i.test(url)) {
    throw new TypeError("httpUrl must be like http://127.0.0.1:50053 or https://HOST, with no user or query");
  }
  const baseUrl = url.replace(/\/+$/, "");
  const open = new Set<AbortController>();
  // Connect aborts a call's signal whenever the call ends, also when it ends well.
  const send = (input: Parameters<typeof fetch>[0], init?: RequestInit, more?: RequestInit) => {
    const request = new AbortController();
    init?.signal?.throwIfAborted();
    init?.signal?.addEventListener("abort", () => {
      open.delete(request);
      request.abort();
    });
    open.add(request);
    // Connect's own choice is "error", which Cloudflare's runtime refuses. With it, too, Node 20 forgets the signal of
    // an open answer at its next garbage collection, and the command that the caller gave up would run on.
    return (given ?? platform.fetch)(input, { ...init, redirect: "manual", ...more, signal: request.signal });
  };
  const connect = createConnectTransport({ baseUrl, interceptors, useBinaryFormat: true, fetch: send });
  // A PUT answers, and fails, as a unary call in JSON does. So it is one, with another request.
  const put: Transport["stream"] = async (method, signal, timeoutMs, header, input, contextValues) => {
    const messages = created(method.input, input) as Uploading;
    const upload: typeof fetch = async (_, init) => {
      const target = baseUrl + (await unlessAborted(routeOf(method.name, messages), init!.signal!));
      const body = await unlessAborted(bodyOf(messages), init!.signal!);
      const headers = new Headers(init!.headers);
      headers.set("content-type", "application/octet-stream");
      return send(
        target,
        { ...init, method: "PUT", headers, body, duplex: "half" } as RequestInit,
        platform.uploadOptions,
      );
    };
    const once = createConnectTransport({ baseUrl, interceptors, fetch: upload });
    const nothing = create(method.input) as MessageInitShape<typeof method.input>;
    try {
      const response = await once.unary(
        { ...method, methodKind: "unary" },
        signal,
        timeoutMs,
        header,
        nothing,
        contextValues,
      );
      return { ...response, stream: true, method, message: created(method.output, [response.message as never]) };
    } finally {
      messages.return?.().catch(() => {});
    }
  };
  return {
    address: baseUrl,
    transport: {
      unary: connect.unary,
      stream: (method, ...rest) => (method.methodKind === "client_streaming" ? put : connect.stream)(method, ...rest),
    },
    close: () => open.forEach((request) => request.abort()),
  };
}

async function routeOf(rpc: string, messages: Uploading): Promise<string> {
  if (rpc === "UploadBuildContext") return "/v1/build-contexts";
  const first = (await messages.next()).value?.message;
  if (first?.case !== "header") throw new ConnectError("an upload must begin with its header", Code.InvalidArgument);
  const { sandboxId, path, user } = first.value;
  const query = new URLSearchParams({ path, user });
  if ("mode" in first.value && first.value.mode !== undefined) query.set("mode", first.value.mode.toString(8));
  return `/v1/sandboxes/${encodeURIComponent(sandboxId)}/${rpc === "WriteFile" ? "file" : "archive"}?${query}`;
}

/** The end of the body is the commit, so without a commit the body must break instead. */
async function bodyOf(messages: Uploading): Promise<ReadableStream<Uint8Array> | Blob> {
  const body = new ReadableStream<Uint8Array>({
    async pull(controller) {
      const next = (await messages.next()).value?.message;
      if (next?.case === "data") controller.enqueue(next.value);
      else if (next?.case === "commit") controller.close();
      else throw new ConnectError("an upload must end with its commit", Code.InvalidArgument);
    },
  });
  // A browser cannot stream a request over HTTP/1.1, and some would send the text "[object ReadableStream]".
  return "XMLHttpRequest" in globalThis ? new Response(body).blob() : body;
}

async function* created<D extends DescMessage>(
  schema: D,
  inits: AsyncIterable<MessageInitShape<D>> | MessageInitShape<D>[],
) {
  for await (const init of inits) yield create(schema, init);
}
