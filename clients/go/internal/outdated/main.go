// Command outdated tries what the first release's server lacks, and prints how each attempt ends.
// tests/integration/sdks/test_released_server.py runs it against that server.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"strings"

	sk "sandkeeper"
)

func main() {
	ctx := context.Background()
	client, quiet := must(sk.NewClient(sk.Options{})), must(sk.NewClient(sk.Options{NoWake: true}))
	defer client.Close()
	defer quiet.Close()
	box := must(client.CreateSandbox(ctx, &sk.SandboxOptions{ID: "box", Sudo: new(false)}))
	watched := must(quiet.GetSandbox(ctx, box.ID))
	must(box.Exec(ctx, sk.Cmd{Script: "touch plain"}))
	must(box.Files.List(ctx, ".", &sk.ListOptions{Depth: 1}))

	mounts := []sk.Mount{{VolumeID: "cache", Path: "/cache", ReadOnly: true}}
	credentials := []sk.Credential{{Host: "api.invalid", Header: "X-Key", Value: "made-up"}}
	clean := sk.Cmd{Script: "touch ran", CleanEnv: true}
	streamed := clean
	streamed.Stdin, streamed.Stdout = io.MultiReader(strings.NewReader("input")), io.Discard

	report(client.CreateSandbox(ctx, &sk.SandboxOptions{Mounts: mounts}))
	report(client.CreateSandbox(ctx, &sk.SandboxOptions{Sudo: new(true)}))
	report(client.RunOnce(ctx, sk.Cmd{Script: "true"}, &sk.RunOnceOptions{Sandbox: sk.SandboxOptions{Credentials: credentials}}))
	report(nil, box.Update(ctx, sk.SandboxChanges{Credentials: credentials}))
	report(client.RunOnce(ctx, clean, nil))
	report(box.Exec(ctx, clean))
	report(box.Exec(ctx, streamed))
	report(box.Spawn(ctx, clean))
	report(box.Spawn(ctx, sk.Cmd{Script: "touch ran", Service: true}))
	report(box.Files.List(ctx, ".", &sk.ListOptions{Depth: 2}))
	report(watched.Files.Stat(ctx, "plain"))
	report(watched.Files.ReadFile(ctx, "plain"))
	report(box.Fork(ctx, 1, nil))
}

func report(_ any, err error) {
	if errors.Is(err, sk.ErrServerOutdated) {
		fmt.Println("outdated:", err)
	} else {
		fmt.Println("not refused:", err)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
