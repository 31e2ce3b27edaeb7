package suite

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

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

// losingAnswers returns a client, and a context that is cancelled just as the method's answer comes.
func losingAnswers(t *testing.T, lost string) (*sk.Client, context.Context) {
	cancellable, cancel := context.WithCancel(ctx)
	t.Cleanup(cancel)
	loseAnswer := func(
		ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, _ ...grpc.CallOption,
	) error {
		if err := invoke(ctx, method, request, reply, conn); err != nil || method != lost {
			return err
		}
		cancel()
		return status.FromContextError(ctx.Err()).Err()
	}
	return newClient(t, sk.Options{DialOptions: []grpc.DialOption{grpc.WithUnaryInterceptor(loseAnswer)}}), cancellable
}

func TestACreateThatIsCancelledAsItsAnswerComesLeavesNothing(t *testing.T) {
	client, cancellable := losingAnswers(t, pb.SandboxService_CreateSandbox_FullMethodName)
	labels := ownLabels()
	is(t, errorOf(client.CreateSandbox(cancellable, &sk.SandboxOptions{Labels: labels})), context.Canceled)
	ok(t, client.Close())
	equal(t, len(must(connect(t).ListSandboxes(ctx, &sk.SandboxFilter{Labels: labels}))), 0)
}

func TestAForkThatIsCancelledAsItsAnswerComesLeavesNothingUnlessItCanBeFound(t *testing.T) {
	box := newSandbox(t)
	for id, left := range map[string]int{"": 0, "named": 2} {
		client, cancellable := losingAnswers(t, pb.SandboxService_ForkSandbox_FullMethodName)
		options := &sk.ForkOptions{ID: id, Labels: ownLabels()}
		is(t, errorOf(must(client.GetSandbox(ctx, box.ID)).Fork(cancellable, 2, options)), context.Canceled)
		ok(t, client.Close())
		equal(t, len(must(connect(t).DestroySandboxes(ctx, options.Labels))), left)
	}
}

func TestASpawnThatIsCancelledAsItsAnswerComesIsKilledUnlessItCanBeFound(t *testing.T) {
	for id, outcome := range map[string]sk.Outcome{"": sk.OutcomeCancelled, "named": 0} {
		box := newSandbox(t)
		client, cancellable := losingAnswers(t, pb.SessionService_StartCommand_FullMethodName)
		cmd := sk.Cmd{ID: id, Argv: []string{"sleep", "600"}}
		is(t, errorOf(must(client.GetSandbox(ctx, box.ID)).Spawn(cancellable, cmd)), context.Canceled)
		ok(t, client.Close())
		equal(t, must(box.ListCommands(ctx))[0].Info().GetResult().GetOutcome(), outcome)
	}
}

func TestASpawnThatIsCancelledDuringItsInputIsKilled(t *testing.T) {
	box := newSandbox(t)
	client, cancellable := losingAnswers(t, pb.SessionService_WriteStdin_FullMethodName)
	cmd := sk.Cmd{ID: "named", Argv: []string{"cat"}, Stdin: io.MultiReader(strings.NewReader("part"))}
	is(t, errorOf(must(client.GetSandbox(ctx, box.ID)).Spawn(cancellable, cmd)), context.Canceled)
	ok(t, client.Close())
	equal(t, must(box.ListCommands(ctx))[0].Info().GetResult().GetOutcome(), sk.OutcomeCancelled)
}

// breakable returns a client, and a function that cuts its connection.
func breakable(t *testing.T, retryFor time.Duration) (client *sk.Client, cut func()) {
	var latest atomic.Pointer[net.Conn]
	dial := func(ctx context.Context, _ string) (net.Conn, error) {
		network := "tcp"
		address, isUnix := strings.CutPrefix(setting("ADDRESS"), "unix:")
		if isUnix {
			network = "unix"
		}
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		latest.Store(&conn)
		return conn, err
	}
	client = newClient(t, sk.Options{RetryFor: retryFor, DialOptions: []grpc.DialOption{grpc.WithContextDialer(dial)}})
	return client, func() { (*latest.Load()).Close() }
}

func TestALongUnaryCallSurvivesBreaksThatAreFurtherApartThanRetryFor(t *testing.T) {
	const retryFor = 5 * time.Second // Reconnecting must fit in it, even on a busy host.
	box := newSandbox(t)
	client, cut := breakable(t, retryFor)
	waiter, ended := must(client.GetSandbox(ctx, box.ID)), make(chan error, 1)
	go func() { ended <- waiter.WaitForPort(ctx, 8000, nil) }()
	// Time itself is what is tested.
	for _, pause := range []time.Duration{200 * time.Millisecond, retryFor + time.Second} {
		time.Sleep(pause)
		cut()
	}
	must(box.Spawn(ctx, sk.Cmd{Script: "python3 -m http.server -b 127.0.0.1 8000"}))
	ok(t, <-ended)
}

func TestABuildGoesOnAfterALostConnection(t *testing.T) {
	client, cut := breakable(t, 0)
	step := "RUN cat /proc/sys/kernel/random/uuid | tee /mark; until [ -e /go-on ]; do sleep 0.02; done # " + rand.Text()
	directory := localTree(t, map[string]string{"Dockerfile": "FROM " + setting("IMAGE") + "\n" + step + "\n"})
	var log strings.Builder
	var cutting, releasing sync.Once
	marks := regexp.MustCompile(`(?m)^[0-9a-f-]{36}\n`)
	// The step waits for this, so the build cannot end before the client has attached again.
	release := func() {
		for _, box := range must(client.ListSandboxes(ctx, &sk.SandboxFilter{States: []sk.SandboxState{sk.StateRunning}})) {
			if _, isBuilding := box.Info().Labels["sandkeeper.build"]; isBuilding {
				ok(t, box.Files.AsUser("root").WriteFile(ctx, "/go-on", nil, 0))
			}
		}
	}
	output := writerFunc(func(data []byte) error {
		log.Write(data)
		switch len(marks.FindAllString(log.String(), -1)) {
		case 1:
			cutting.Do(cut)
		case 2:
			releasing.Do(release)
		}
		return nil
	})
	bounded, cancel := context.WithTimeout(ctx, 4*patience)
	defer cancel()
	snapshot := must(client.Build(bounded, directory, &sk.BuildOptions{Output: output, Network: sk.NetworkNone}))
	mark := run(t, create(t, client, &sk.SandboxOptions{SnapshotID: snapshot.SnapshotId}), "cat /mark")
	// The log began again, and the step did not.
	equal(t, marks.FindAllString(log.String(), -1), []string{mark, mark})
}

func TestACallThatTheServerLacksSaysSo(t *testing.T) {
	misname := func(
		ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, _ ...grpc.CallOption,
	) error {
		return invoke(ctx, method+"OfTheFuture", request, reply, conn)
	}
	_, err := newClient(t, sk.Options{DialOptions: []grpc.DialOption{grpc.WithUnaryInterceptor(misname)}}).ServerInfo(ctx)
	equal(t, []any{status.Code(err), strings.Contains(err.Error(), "older than this SDK")}, []any{codes.Unimplemented, true})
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
