package suite

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	sk "sandkeeper"
	pb "sandkeeper/sandkeeperv1"
)

func TestAnErrorIsReadInEveryWayEvenWhenWrapped(t *testing.T) {
	client := connect(t)
	err := fmt.Errorf("wrapped: %w", errorOf(client.GetSandbox(ctx, "missing")))
	is(t, err, sk.ErrSandboxNotFound, sk.ErrNotFound)
	equal(t, []bool{errors.Is(err, sk.ErrFileNotFound), errors.Is(err, os.ErrNotExist)}, []bool{false, false})
	equal(t, []any{status.Code(err), sk.Details(err).Reason}, []any{codes.NotFound, "SANDBOX_NOT_FOUND"})
	equal(t, must(client.ServerInfo(ctx)).ReadOnly, false)
	is(t, errorOf(newClient(t, sk.Options{APIKey: "wrong"}).ServerInfo(ctx)), sk.ErrUnauthenticated)
	is(t, errorOf(newClient(t, sk.Options{Address: setting("ABSENT")}).ServerInfo(ctx)), sk.ErrConnectionFailed)
}

func TestClosingTheClientEndsItsStreams(t *testing.T) {
	client := connect(t)
	events := client.StreamEvents(ctx, &sk.StreamEventsOptions{Labels: ownLabels()})
	go client.Close()
	is(t, errorOf(first(events)), sk.ErrClientClosed)
	is(t, errorOf(client.ServerInfo(ctx)), sk.ErrClientClosed)
}

func TestNoWakeLeavesASandboxStopped(t *testing.T) {
	box := newSandbox(t)
	run(t, box, "touch file")
	ok(t, box.Stop(ctx, nil))
	viewer := must(newClient(t, sk.Options{NoWake: true}).GetSandbox(ctx, box.ID))
	for _, err := range []error{
		errorOf(viewer.Files.ReadFile(ctx, "file")),
		errorOf(viewer.Files.List(ctx, ".", nil)),
		errorOf(viewer.Files.Watch(ctx, ".", nil)),
		viewer.Files.Download(ctx, ".", t.TempDir(), nil),
		errorOf(viewer.ListSessions(ctx)),
		errorOf(viewer.ListCommands(ctx)),
	} {
		is(t, err, sk.ErrSandboxStopped)
	}
	run(t, viewer, "true")
	equal(t, must(viewer.Files.Exists(ctx, "file")), true)
}

func TestACreateThatIsCancelledAsItsAnswerComesLeavesNothing(t *testing.T) {
	cancellable, cancel := context.WithCancel(ctx)
	defer cancel()
	loseAnswer := func(
		ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, _ ...grpc.CallOption,
	) error {
		if err := invoke(ctx, method, request, reply, conn); err != nil || method != pb.SandboxService_CreateSandbox_FullMethodName {
			return err
		}
		cancel()
		return status.FromContextError(ctx.Err()).Err()
	}
	client, labels := newClient(t, sk.Options{DialOptions: []grpc.DialOption{grpc.WithUnaryInterceptor(loseAnswer)}}), ownLabels()
	is(t, errorOf(client.CreateSandbox(cancellable, &sk.SandboxOptions{Labels: labels})), context.Canceled)
	ok(t, client.Close())
	equal(t, len(must(connect(t).ListSandboxes(ctx, &sk.SandboxFilter{Labels: labels}))), 0)
}

func TestAPrivateServerEndsWithItsClient(t *testing.T) {
	_, err := sk.NewLocalClient(ctx, &sk.LocalOptions{Settings: map[string]string{"no_such_setting": "1"}})
	equal(t, strings.Contains(fmt.Sprint(err), "no-such-setting"), true)
	is(t, errorOf(sk.NewLocalClient(ctx, &sk.LocalOptions{Settings: map[string]string{"HTTP-listen": "127.0.0.1:0"}})), sk.ErrInvalidArgument)
	client := must(sk.NewLocalClient(ctx, nil))
	process := fmt.Sprint("/proc/", must(client.CreateSandbox(ctx, nil)).Info().Pid)
	ok(t, client.Close())
	equal(t, becomes(func() bool { return errorOf(os.Stat(process)) != nil }), true)
	equal(t, must(filepath.Glob(setting("TMPDIR")+"/sandkeeper-*")), nil)
}
