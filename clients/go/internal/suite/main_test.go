// Package suite uses the SDK as a program would, against a real server.
// tests/integration/sdks/test_go.py starts the server, and runs a copy of this from outside the checkout.
package suite

import (
	"bytes"
	"context"
	"errors"
	"iter"
	"log"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"runtime/pprof"
	"testing"
	"time"

	sk "sandkeeper"
)

const patience = 30 * time.Second

// ctx never ends. A test's own context would, and so hide whatever the SDK had left running.
var ctx = context.Background()

func setting(name string) string {
	value := os.Getenv(name)
	if value == "" {
		log.Fatalf("%s is not set; tests/integration/sdks/test_go.py runs this suite", name)
	}
	return value
}

func newClient(t *testing.T, options sk.Options) *sk.Client {
	if options.Address == "" {
		options.Address = setting("ADDRESS")
	}
	if options.APIKey == "" {
		options.APIKey = setting("KEY")
	}
	client := must(sk.NewClient(options))
	t.Cleanup(func() { client.Close() })
	return client
}

func connect(t *testing.T) *sk.Client {
	client := newClient(t, sk.Options{})
	t.Cleanup(func() { checkForLeaks(t) })
	return client
}

// checkForLeaks must run before the sandbox is destroyed or the client closed, since either would end a call.
func checkForLeaks(t *testing.T) {
	var stacks bytes.Buffer
	if !becomes(func() bool {
		stacks.Reset()
		pprof.Lookup("goroutine").WriteTo(&stacks, 2)
		isStreaming := bytes.Contains(stacks.Bytes(), []byte("grpc.newClientStream"))
		return !isStreaming && !bytes.Contains(stacks.Bytes(), []byte("\nsandkeeper."))
	}) {
		t.Fatalf("a goroutine or a call is left:\n%s", &stacks)
	}
}

func create(t *testing.T, client *sk.Client, options *sk.SandboxOptions) *sk.Sandbox {
	box := must(client.CreateSandbox(ctx, options))
	// The test's context has ended by then.
	t.Cleanup(func() { ok(t, box.Destroy(t.Context())) })
	t.Cleanup(func() { checkForLeaks(t) })
	return box
}

func newSandbox(t *testing.T) *sk.Sandbox { return create(t, connect(t), nil) }

// run returns the stdout of a script that must succeed.
func run(t *testing.T, box *sk.Sandbox, script string) string {
	t.Helper()
	result := must(box.Exec(ctx, sk.Cmd{Script: script}))
	ok(t, result.Err())
	return result.Stdout
}

func must[T any](value T, err error) T {
	if err != nil {
		_, file, line, _ := runtime.Caller(1)
		log.Panicf("%s:%d: %v", filepath.Base(file), line, err)
	}
	return value
}

func errorOf[T any](_ T, err error) error { return err }

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func is(t *testing.T, err error, targets ...error) {
	t.Helper()
	for _, target := range targets {
		if !errors.Is(err, target) {
			t.Errorf("got the error %v, want %v", err, target)
		}
	}
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %#.300v, want %#.300v", got, want)
	}
}

func becomes(condition func() bool) bool {
	for end := time.Now().Add(patience); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(end) {
			return false
		}
	}
	return true
}

func first[T any](items iter.Seq2[T, error]) (T, error) {
	for item, err := range items {
		return item, err
	}
	return *new(T), errors.New("the sequence is empty")
}

func all[T any](items iter.Seq2[T, error]) (list []T) {
	for item, err := range items {
		list = append(list, must(item, err))
	}
	return list
}

// localTree makes a directory with these files, by path.
func localTree(t *testing.T, files map[string]string) string {
	root := t.TempDir()
	for name, text := range files {
		ok(t, os.MkdirAll(filepath.Dir(filepath.Join(root, name)), 0o755))
		ok(t, os.WriteFile(filepath.Join(root, name), []byte(text), 0o644))
	}
	return root
}

type writerFunc func([]byte) error

func (f writerFunc) Write(data []byte) (int, error) { return len(data), f(data) }

var errBroken = errors.New("broken on purpose")
