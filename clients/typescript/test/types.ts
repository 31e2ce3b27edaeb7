// Only compiled. Each line fails if a type has become `any`, or has changed.
import type {
  EventInfo,
  ExecResult,
  LogLine,
  Sandbox,
  SandboxHandle,
  SandboxInfo,
  SandboxState,
  ServerInfo,
} from "sandkeeper";

type Same<A, B> = (<T>() => T extends A ? 1 : 2) extends <T>() => T extends B ? 1 : 2 ? true : false;
type All<Checks extends true[]> = Checks;

export type Checks = All<
  [
    Same<SandboxInfo["state"], "stopped" | "starting" | "running" | "unhealthy" | "stopping" | "failed">,
    Same<SandboxInfo["createTime"], Date>,
    Same<SandboxInfo["expireTime"], Date | undefined>,
    Same<SandboxInfo["pid"], number>,
    Same<SandboxInfo["healthy"], boolean>,
    Same<SandboxInfo["spec"]["ttlMs"], number | undefined>,
    Same<SandboxInfo["spec"]["resources"]["memoryBytes"], number>,
    Same<ServerInfo["providers"][0]["capabilities"]["networkModes"], ("none" | "public" | "allowlist")[]>,
    Same<ExecResult["durationMs"], number>,
    Same<ExecResult["exitCode"], number | undefined>,
    Same<LogLine["stream"], "stdout" | "stderr" | undefined>,
    Same<EventInfo["data"]["commandId"], string>,
    Same<Sandbox["state"], SandboxState>,
  ]
>;

// @ts-expect-error The option is `timeoutMs`.
export const misspelled = (box: SandboxHandle) => box.exec("true", { timeout: 1 });
