// From the messages of a cell of Python to its plain results.
import { CodeErrorSchema, type CodeOutput } from "../gen/sandkeeper/v1/code_pb.js";
import type { RunCodeResponse } from "../gen/sandkeeper/v1/session_service_pb.js";
import type { CellOutput, CellResult } from "../records.js";
import { utf8Decoder } from "../wire/data.js";
import { plain } from "../wire/decoding.js";
import { endOf } from "./output.js";

export function cellOutput({ output }: CodeOutput): CellOutput {
  switch (output.case) {
    case "display":
    case "value":
      return {
        kind: output.case,
        text: utf8Decoder().decode(output.value.data["text/plain"]),
        data: output.value.data,
      };
    case "error":
      return { kind: "error", text: output.value.traceback, data: {}, error: plain(CodeErrorSchema, output.value) };
    default:
      return { kind: output.case ?? "stdout", text: output.value ?? "", data: {} };
  }
}

export function cellResult(response: RunCodeResponse): CellResult {
  const { commandId, interpreterRestarted, truncated } = response;
  const outputs = response.outputs.map(cellOutput);
  const ofKind = (kind: CellOutput["kind"]) => outputs.filter((output) => output.kind === kind);
  const textOf = (kind: CellOutput["kind"]) =>
    ofKind(kind)
      .map((output) => output.text)
      .join("");
  return {
    ...endOf(response.result),
    ...{ commandId, interpreterRestarted, truncated, outputs },
    stdout: textOf("stdout"),
    stderr: textOf("stderr"),
    value: ofKind("value")[0],
    error: ofKind("error")[0]?.error,
    images: outputs.map((output) => output.data["image/png"]).filter(Boolean),
  };
}
