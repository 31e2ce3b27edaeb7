// Hello creates a sandbox, runs a command in it, and destroys it.
package main

import (
	"context"
	"fmt"
	"log"

	"sandkeeper"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	client, err := sandkeeper.NewClient(sandkeeper.Options{})
	if err != nil {
		return err
	}
	defer client.Close()
	box, err := client.CreateSandbox(ctx, nil)
	if err != nil {
		return err
	}
	defer box.Destroy(ctx)

	result, err := box.Exec(ctx, sandkeeper.Cmd{Script: "echo hello from $(uname -s)"})
	if err != nil {
		return err
	}
	fmt.Print(result.Stdout)
	fmt.Println("exit code", result.ExitCode)
	return nil
}
