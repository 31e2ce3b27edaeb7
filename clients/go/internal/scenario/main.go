// Scenario is run by tests/integration/sdks/test_released_programs.py, which restarts the server when
// asked on stdout. It uses only what the first release exported.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"sandkeeper"
	pb "sandkeeper/sandkeeperv1"
)

const id = "go"

func must[T any](value T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return value
}

func expect[T comparable](got, want T) {
	if got != want {
		log.Panicf("got %v, want %v", got, want)
	}
}

func main() {
	ctx := context.Background()
	client := must(sandkeeper.NewClient(sandkeeper.Options{}))
	defer client.Close()

	events := make(chan string, 16)
	go func() {
		for response, err := range client.WatchEvents(ctx, &pb.WatchLifecycleEventsRequest{SandboxId: id, FromBeginning: true}) {
			if event := must(response, err).GetEvent(); event != nil {
				if events <- event.GetEventType(); event.GetEventType() == "sandbox.destroyed" {
					return
				}
			}
		}
	}()

	spec := &pb.SandboxSpec{MainCommand: []string{"sh", "-c", "echo up; exec sleep 999"}}
	created := must(client.Sandboxes.CreateSandbox(ctx, &pb.CreateSandboxRequest{SandboxId: id, Spec: spec}))
	expect(created.GetSandbox().GetState(), pb.SandboxState_SANDBOX_STATE_RUNNING)
	env := map[string]string{"WHO": "world"}
	must(client.Sessions.CreateSession(ctx, &pb.CreateSessionRequest{SandboxId: id, SessionId: "work", Env: env}))
	for _, want := range []string{"sandbox.created", "sandbox.started", "session.created"} {
		expect(<-events, want)
	}

	fmt.Println("restart")
	must(fmt.Scanln(new(string)))

	command := &pb.CommandSpec{Script: "echo hello $WHO; (exit 3)"}
	request := &pb.StreamExecRequest{SandboxId: id, SessionId: "work", Command: command}
	stream := must(client.Sessions.StreamExec(ctx, request, grpc.WaitForReady(true)))
	output := ""
	for response, err := stream.Recv(); err != io.EOF; response, err = stream.Recv() {
		output += string(must(response, err).GetOutput().GetData())
		if result := response.GetResult(); result != nil {
			output += fmt.Sprint(result.GetExitCode())
		}
	}
	expect(output, "hello world\n3")

	logs := must(client.Sandboxes.GetLogs(ctx, &pb.GetLogsRequest{SandboxId: id}))
	expect(slices.ContainsFunc(logs.GetEntries(), func(entry *pb.LogEntry) bool { return entry.GetLine() == "up" }), true)

	short, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	_, err := client.Sessions.Exec(short, &pb.ExecRequest{SandboxId: id, Command: &pb.CommandSpec{Script: "sleep 999"}})
	expect(status.Code(err), codes.DeadlineExceeded)
	expect(sandkeeper.Details(err).Metadata["phase"], "exec")

	must(client.Sandboxes.DestroySandbox(ctx, &pb.DestroySandboxRequest{SandboxId: id}))
	_, err = client.Sandboxes.GetSandbox(ctx, &pb.GetSandboxRequest{SandboxId: id})
	expect(sandkeeper.Details(fmt.Errorf("wrapped: %w", err)).Reason, "SANDBOX_NOT_FOUND")
	expect(<-events, "sandbox.destroyed")

	for _, err := range client.WatchEvents(ctx, &pb.WatchLifecycleEventsRequest{Cursor: "nonsense"}) {
		expect(sandkeeper.Details(err).Reason, "INVALID_ARGUMENT")
	}
}
