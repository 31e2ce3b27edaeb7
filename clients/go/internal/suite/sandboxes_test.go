package suite

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	sk "sandkeeper"
)

func ownLabels() map[string]string { return map[string]string{"test": rand.Text()} }

func TestASandboxStopsWakesChangesAndGoes(t *testing.T) {
	client, labels := connect(t), ownLabels()
	options := &sk.SandboxOptions{ID: "named", Labels: labels, Env: map[string]string{"A": "a"}, TTL: time.Hour, IdleTimeout: sk.Never}
	box := create(t, client, options)
	equal(t, must(client.CreateSandbox(ctx, options)).Info().Uid, box.Info().Uid)
	is(t, errorOf(client.CreateSandbox(ctx, &sk.SandboxOptions{ID: "named"})), sk.ErrSandboxExists, sk.ErrAlreadyExists)
	equal(t, []bool{must(box.CheckHealth(ctx)).Healthy, must(box.Usage(ctx)) != nil}, []bool{true, true})

	run(t, box, "B=b")
	// A stop with no grace waits only a second for the shell to report its state. The next script waits for that.
	equal(t, run(t, box, "echo $B"), "b\n")
	other := must(client.GetSandbox(ctx, "named"))
	ok(t, other.Stop(ctx, &sk.StopOptions{GracePeriod: sk.Never}))
	equal(t, len(must(client.ListSandboxes(ctx, &sk.SandboxFilter{Labels: labels, States: []sk.SandboxState{sk.StateStopped}}))), 1)
	ok(t, other.Update(ctx, sk.SandboxChanges{SecretEnv: map[string]string{"C": "c"}, ExpireTime: &time.Time{}}))
	equal(t, []any{other.Info().ExpireTime == nil, other.Info().Labels}, []any{true, labels})
	ok(t, other.Start(ctx, nil))
	// The first handle still knows only the old instance.
	equal(t, run(t, box, "echo $A$B$C"), "abc\n")

	is(t, errorOf(client.DestroySandboxes(ctx, nil)), sk.ErrInvalidArgument)
	equal(t, must(client.DestroySandboxes(ctx, labels)), []string{"named"})
	successor := create(t, client, options)
	ok(t, box.Destroy(ctx))
	equal(t, must(successor.Refresh(ctx)).State, sk.StateRunning)
}

func TestOptionsReachTheServer(t *testing.T) {
	credential := sk.Credential{Host: "api.example.test", Value: "Bearer hidden"}
	box := create(t, connect(t), &sk.SandboxOptions{
		Workdir: "/tmp", MainCommand: []string{"sleep", "600"}, RestartPolicy: sk.RestartAlways, IdleAction: sk.IdleDestroy,
		HealthCheck:  &sk.HealthCheck{Command: []string{"true"}},
		AllowedHosts: []string{credential.Host}, Credentials: []sk.Credential{credential},
	})
	spec := box.Info().Spec
	equal(t, []any{spec.Workdir, spec.RestartPolicy, spec.IdleAction, spec.HealthCheck.Command, spec.Network.Mode, spec.Credentials[0].Host},
		[]any{"/tmp", sk.RestartAlways, sk.IdleDestroy, []string{"true"}, sk.NetworkAllowlist, credential.Host})
	ok(t, box.Update(ctx, sk.SandboxChanges{AllowedHosts: []string{}, Credentials: []sk.Credential{}}))
	equal(t, box.Info().Spec.Network.Mode, sk.NetworkNone)
	equal(t, strings.Contains(fmt.Sprintf("%v %+v %#v", credential, credential, credential), "hidden"), false)
}

func TestResourcesImageAndSudo(t *testing.T) {
	client := connect(t)
	resources := sk.Resources{CPUs: 0.5, MemoryBytes: 256 << 20, MaxProcesses: 64}
	spec := create(t, client, &sk.SandboxOptions{Image: setting("IMAGE"), Resources: resources}).Info().Spec
	equal(t, spec.Image, setting("IMAGE"))
	equal(t, sk.Resources{CPUs: spec.Resources.Cpus, MemoryBytes: spec.Resources.MemoryBytes, MaxProcesses: int(spec.Resources.MaxProcesses)}, resources)
	for _, sudo := range []bool{true, false} {
		box := create(t, client, &sk.SandboxOptions{Sudo: &sudo})
		equal(t, must(box.Exec(ctx, sk.Cmd{Script: "sudo -n true"})).OK(), sudo)
	}
}

func TestASandboxThatFailsToStartIsNotLeftBehind(t *testing.T) {
	client := connect(t)
	options := &sk.SandboxOptions{Labels: ownLabels(), MainCommand: []string{"false"}, HealthCheck: &sk.HealthCheck{TCPPort: 1}}
	is(t, errorOf(client.CreateSandbox(ctx, options)), sk.ErrStartFailed)
	is(t, errorOf(client.CreateSandbox(ctx, &sk.SandboxOptions{Labels: options.Labels, Workdir: "/proc/absent/directory"})), sk.ErrInvalidArgument)
	equal(t, len(must(client.ListSandboxes(ctx, &sk.SandboxFilter{Labels: options.Labels}))), 0)
}

func TestRunOnce(t *testing.T) {
	cmd := sk.Cmd{Script: "cat a -", Stdin: strings.NewReader("b")}
	options := &sk.RunOnceOptions{Files: map[string][]byte{"a": []byte("a")}}
	equal(t, must(connect(t).RunOnce(ctx, cmd, options)).Stdout, "ab")
}

func TestSnapshotsForksAndRestore(t *testing.T) {
	client, labels := connect(t), ownLabels()
	box := create(t, client, nil)
	run(t, box, "echo old > file")
	snapshot := must(box.CreateSnapshot(ctx, nil))
	run(t, box, "echo new > file")
	for _, fork := range must(box.Fork(ctx, 2, &sk.ForkOptions{Labels: labels})) {
		equal(t, run(t, fork, "cat file"), "new\n")
	}
	equal(t, len(must(client.DestroySandboxes(ctx, labels))), 2)
	ok(t, box.Restore(ctx, snapshot.SnapshotId))
	equal(t, run(t, box, "cat file"), "old\n")
	equal(t, must(client.ListSnapshots(ctx, &sk.SnapshotFilter{SandboxID: box.ID}))[0].SnapshotId, snapshot.SnapshotId)
	ok(t, client.DeleteSnapshot(ctx, snapshot.SnapshotId))
	is(t, box.Restore(ctx, snapshot.SnapshotId), sk.ErrSnapshotNotFound)
}

func TestVolumesAndHostDirectories(t *testing.T) {
	client, labels := connect(t), ownLabels()
	ok(t, os.MkdirAll("host", 0o755))
	ok(t, os.WriteFile("host/file", []byte("kept"), 0o644))
	id := must(client.CreateVolume(ctx, &sk.VolumeOptions{Labels: labels})).VolumeId
	options := &sk.SandboxOptions{Mounts: []sk.Mount{{VolumeID: id, Path: "/cache"}, {HostPath: "host", Path: "/host", ReadOnly: true}}}
	for _, script := range []string{"tee /cache/file < /host/file", "cat /cache/file"} {
		box := create(t, client, options)
		equal(t, run(t, box, script), "kept")
		is(t, client.DeleteVolume(ctx, id), sk.ErrVolumeInUse)
		ok(t, box.Destroy(ctx))
	}
	equal(t, len(must(client.ListVolumes(ctx, &sk.VolumeFilter{Labels: labels}))), 1)
	ok(t, client.DeleteVolume(ctx, id))
}

func TestBuilds(t *testing.T) {
	client, from := connect(t), "FROM "+setting("IMAGE")+"\n"
	directory := localTree(t, map[string]string{
		"Dockerfile": from + "ARG WORD\nCOPY . /app\nRUN printf $WORD$WORD\n", "failing": from + "RUN false\n",
		".dockerignore": "secret\r\nfailing\r\n", "secret": "",
	})
	var log strings.Builder
	options := &sk.BuildOptions{Args: map[string]string{"WORD": "ab"}, Output: &log, Network: sk.NetworkNone}
	snapshot := must(client.Build(ctx, directory, options))
	equal(t, strings.Contains(log.String(), "RUN printf $WORD$WORD\nabab\n"), true)
	box := create(t, client, &sk.SandboxOptions{SnapshotID: snapshot.SnapshotId})
	equal(t, names(must(box.Files.List(ctx, "/app", nil))), []string{".dockerignore", "Dockerfile"})

	_, err := client.Build(ctx, directory, &sk.BuildOptions{Dockerfile: directory + "/failing", Network: sk.NetworkNone})
	failure, _ := errors.AsType[*sk.Error](err)
	equal(t, []any{failure.Reason, failure.Metadata["line"]}, []any{sk.ErrBuildFailed, "2"})
}

func TestPorts(t *testing.T) {
	box := newSandbox(t)
	site := must(box.Spawn(ctx, sk.Cmd{Script: "python3 -m http.server -b 127.0.0.1 8000", Service: true}))
	ok(t, box.WaitForPort(ctx, 8000, &sk.WaitForPortOptions{HTTPPath: "/", CommandID: site.ID}))
	url := must(box.ExposePort(ctx, 8000))
	equal(t, must(box.Refresh(ctx)).Ports[0].Url, url)
	ok(t, box.UnexposePort(ctx, 8000))
	equal(t, len(must(box.Refresh(ctx)).Ports), 0)
	failing := must(box.Spawn(ctx, sk.Cmd{Script: "false"}))
	is(t, box.WaitForPort(ctx, 8001, &sk.WaitForPortOptions{CommandID: failing.ID}), sk.ErrCommandExited)
}

func TestLogs(t *testing.T) {
	box := create(t, connect(t), &sk.SandboxOptions{
		MainCommand: []string{"sh", "-c", "echo one; echo two; until [ -e go ]; do sleep 0.02; done; echo three; sleep 600"},
	})
	lines := box.StreamLogs(ctx, &sk.StreamLogsOptions{FromBeginning: true})
	one := must(first(lines))
	for one.Line != "one" {
		one = must(first(lines))
	}
	equal(t, must(first(lines)).Line, "two")
	later := box.StreamLogs(ctx, &sk.StreamLogsOptions{OnlyNew: true})
	ok(t, box.Files.WriteFile(ctx, "go", nil, 0))
	equal(t, must(first(later)).Line, "three")
	equal(t, must(box.Logs(ctx, 1))[0].Line, "three")
	equal(t, len(all(box.StreamLogs(ctx, &sk.StreamLogsOptions{Cursor: one.Cursor, NoFollow: true}))), 2)
	is(t, errorOf(first(box.StreamLogs(ctx, &sk.StreamLogsOptions{Cursor: one.Cursor, Tail: 1}))), sk.ErrInvalidArgument)
}

func TestEvents(t *testing.T) {
	client, labels := connect(t), ownLabels()
	types := []string{"sandbox.created", "sandbox.destroyed"}
	var saved string
	events := client.StreamEvents(ctx, &sk.StreamEventsOptions{Labels: labels, Types: types, OnCursor: func(cursor string) { saved = cursor }})
	ok(t, create(t, client, &sk.SandboxOptions{Labels: labels}).Destroy(ctx))
	for event, err := range events {
		if must(event, err).EventType == "sandbox.destroyed" {
			break
		}
	}
	// The loop left before it had dealt with the last event, so another process would get that one again.
	resumed := client.StreamEvents(ctx, &sk.StreamEventsOptions{Labels: labels, Types: types, Cursor: saved})
	equal(t, must(first(resumed)).EventType, "sandbox.destroyed")
	equal(t, len(all(client.ListEvents(ctx, &sk.ListEventsOptions{Labels: labels, Types: types}))), 2)
	newest := all(client.ListEvents(ctx, &sk.ListEventsOptions{Labels: labels, NewestFirst: true, Limit: 1}))
	equal(t, []any{len(newest), newest[0].EventType}, []any{1, "sandbox.destroyed"})
}

func TestWebhooks(t *testing.T) {
	client, labels := connect(t), ownLabels()
	webhook, secret, err := client.CreateWebhook(ctx, setting("HOOK"), &sk.WebhookOptions{Labels: labels, Types: []string{"sandbox.created"}})
	ok(t, err)
	id := webhook.WebhookId
	create(t, client, &sk.SandboxOptions{Labels: labels})
	delivered := client.ListWebhookDeliveries(ctx, &sk.DeliveryFilter{WebhookID: id, State: sk.DeliveryDelivered})
	equal(t, becomes(func() bool { return len(all(delivered)) == 1 }), true)
	equal(t, must(client.RotateWebhookSecret(ctx, id, sk.Never)) == secret, false)
	ok(t, client.RedeliverEvents(ctx, id, ""))
	equal(t, must(client.ListWebhooks(ctx))[0].WebhookId, id)
	ok(t, client.DeleteWebhook(ctx, id))
	is(t, client.DeleteWebhook(ctx, id), sk.ErrWebhookNotFound)
}
