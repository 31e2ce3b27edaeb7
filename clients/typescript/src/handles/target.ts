// Sending a command so that it cannot run twice.
//
// A command's id makes a retry safe only while the sandbox remembers it, and a crash can lose that memory. So every
// attempt names the instance that it is meant for. When a first attempt finds another instance, nothing ran, and it
// is sent to the new one. When a retry does, the outcome is unknown, and the caller is told.
import type {
  DescMessage,
  DescMethodServerStreaming,
  DescMethodUnary,
  MessageInitShape as Init,
  MessageShape as Shape,
} from "@bufbuild/protobuf";

import { InstanceChangedError } from "../errors/reasons.js";
import { type Sandbox, SandboxState } from "../gen/sandkeeper/v1/sandbox_pb.js";
import { SandboxService } from "../gen/sandkeeper/v1/sandbox_service_pb.js";
import { Caller, type CallOptions } from "../wire/caller.js";
import type { Connection } from "../wire/connection.js";
import { Retries } from "../wire/retries.js";

const MAX_INSTANCES_TRIED = 3;

/** A sandbox, and the instance of it that was last seen running. */
export class Target {
  #instanceId = "";

  constructor(
    readonly connection: Connection,
    readonly sandboxId: string,
  ) {}

  caller(options?: CallOptions): Caller {
    return Caller.of(this.connection, options);
  }

  observe({ state, instanceId }: Sandbox): void {
    this.#instanceId = state === SandboxState.RUNNING || state === SandboxState.UNHEALTHY ? instanceId : "";
  }

  async call<I extends DescMessage, O extends DescMessage>(
    caller: Caller,
    method: DescMethodUnary<I, O>,
    request: Init<I>,
  ): Promise<Shape<O>> {
    for (let tried = 1; ; tried++) {
      const retries = await this.#pin(caller, request);
      try {
        return await caller.call(method, request, retries);
      } catch (error) {
        this.#throwUnlessUnstarted(error, retries, tried);
      }
    }
  }

  async *stream<I extends DescMessage, O extends DescMessage>(
    caller: Caller,
    method: DescMethodServerStreaming<I, O>,
    request: Init<I>,
  ): AsyncGenerator<Shape<O>, void> {
    for (let tried = 1; ; tried++) {
      const retries = await this.#pin(caller, request);
      try {
        return yield* caller.stream(method, request, retries);
      } catch (error) {
        this.#throwUnlessUnstarted(error, retries, tried);
      }
    }
  }

  async #pin(caller: Caller, request: object): Promise<Retries> {
    if (!this.#instanceId) {
      const { sandbox } = await caller.call(SandboxService.method.startSandbox, {
        sandboxId: this.sandboxId,
        wake: true,
      });
      this.#instanceId = sandbox!.instanceId;
    }
    Object.assign(request, { sandboxId: this.sandboxId, ifInstanceId: this.#instanceId });
    return new Retries(this.connection);
  }

  #throwUnlessUnstarted(error: unknown, retries: Retries, tried: number): void {
    if (!(error instanceof InstanceChangedError)) throw error;
    this.#instanceId = "";
    if (retries.mayHaveArrived || tried === MAX_INSTANCES_TRIED) throw error;
  }
}
