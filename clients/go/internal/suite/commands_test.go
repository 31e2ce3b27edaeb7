package suite

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"time"

	sk "sandkeeper"
)

func TestACommandThatFailsIsAResult(t *testing.T) {
	box := newSandbox(t)
	for _, limit := range []int{0, 1000} { // A stream, and then one unary call.
		result := must(box.Exec(ctx, sk.Cmd{Script: `printf 'a\377'; printf '\033b' >&2; (exit 3)`, MaxOutputBytes: limit}))
		equal(t, []any{result.Stdout, result.Stderr, result.ExitCode, len(result.Output())}, []any{"a\xff", "\x1bb", 3, 4})
		failure, _ := errors.AsType[*sk.CommandFailedError](result.Err())
		equal(t, failure.Error(), `sandkeeper: the command exited with code 3: "\x1bb"`)
	}
	equal(t, must(box.Exec(ctx, sk.Cmd{Argv: []string{"no-such-program"}})).StartFailure, sk.StartFailureNotFound)
	equal(t, must(box.Exec(ctx, sk.Cmd{Script: "sleep 60", Timeout: 50 * time.Millisecond})).Outcome, sk.OutcomeTimedOut)
	equal(t, run(t, box, ""), "")
	is(t, errorOf(box.Exec(ctx, sk.Cmd{Script: "true", Daemon: true})), sk.ErrInvalidArgument)
	is(t, errorOf(box.Exec(ctx, sk.Cmd{Script: "true", Argv: []string{"true"}})), sk.ErrInvalidArgument)
	is(t, errorOf(box.Exec(ctx, sk.Cmd{Script: "echo \xff"})), sk.ErrInvalidArgument)
}

func TestACommandHasItsOwnOptionsAndRunsOnceForItsID(t *testing.T) {
	box := newSandbox(t)
	cmd := sk.Cmd{
		ID: "once", Script: "echo $A$B $PWD | tee -a log", Dir: "/tmp",
		Env: map[string]string{"A": "a"}, SecretEnv: map[string]string{"B": "b"},
	}
	for range 2 {
		equal(t, must(box.Exec(ctx, cmd)).Stdout, "ab /tmp\n")
	}
	equal(t, run(t, box, "cat /tmp/log; echo $A; export KEPT=1"), "ab /tmp\n\n")
	equal(t, must(box.Exec(ctx, sk.Cmd{Script: "echo $KEPT", CleanEnv: true})).Stdout, "\n")
}

func TestAResultKeepsTheEndOfLongOutput(t *testing.T) {
	box := newSandbox(t)
	for _, limit := range []int{4, 300_000} {
		result := must(box.Exec(ctx, sk.Cmd{Script: "head -c 1000000 /dev/zero; echo end", MaxOutputBytes: limit}))
		equal(t, []any{len(result.Stdout), result.Truncated, result.Output()[limit-4:]}, []any{limit, true, "end\n"})
	}
}

func TestLargeInputAndOutputFlowTogether(t *testing.T) {
	box := newSandbox(t)
	data := bytes.Repeat([]byte("0123456789"), 600_000)
	var output bytes.Buffer
	result := must(box.Exec(ctx, sk.Cmd{Argv: []string{"cat"}, Stdin: bytes.NewReader(data), Stdout: &output}))
	equal(t, []any{bytes.Equal(output.Bytes(), data), result.Stdout}, []any{true, ""})
	equal(t, must(box.Exec(ctx, sk.Cmd{Script: "head -c 3", Stdin: bytes.NewReader(data)})).Stdout, "012")
	equal(t, must(box.Exec(ctx, sk.Cmd{Script: "cat", Stdin: strings.NewReader("short")})).Stdout, "short")

	blocked, writer := io.Pipe()
	defer writer.Close()
	ok(t, must(box.Exec(ctx, sk.Cmd{Script: "true", Stdin: blocked})).Err())
}

func TestACommandIsKilledWhenItsCallerGivesUp(t *testing.T) {
	box := newSandbox(t)
	cancellable, cancel := context.WithCancel(ctx)
	defer cancel()
	for _, way := range []struct {
		cmd   sk.Cmd
		cause error
	}{
		{sk.Cmd{ID: "writer", Stdout: writerFunc(func([]byte) error { return errBroken })}, errBroken},
		{sk.Cmd{ID: "reader", Stdin: iotest.ErrReader(errBroken)}, errBroken},
		{sk.Cmd{ID: "context", Stdout: writerFunc(func([]byte) error { cancel(); return nil })}, context.Canceled},
	} {
		cmd, cause := way.cmd, way.cause
		cmd.Script = "echo begun; sleep 600"
		is(t, errorOf(box.Exec(cancellable, cmd)), cause)
		equal(t, must(must(box.GetCommand(ctx, cmd.ID)).Wait(ctx, nil)).Outcome, sk.OutcomeCancelled)
	}
}

func TestASpawnedCommandTakesInputAndOutlivesAWait(t *testing.T) {
	box := newSandbox(t)
	job := must(box.Spawn(ctx, sk.Cmd{Argv: []string{"sort"}, Stdin: strings.NewReader("c\n"), OpenStdin: true}))
	short, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	is(t, errorOf(job.Wait(short, nil)), context.DeadlineExceeded, sk.ErrDeadlineExceeded)

	must(io.WriteString(job.Stdin(ctx), "b\n"))
	stdin := job.Stdin(ctx)
	must(io.WriteString(stdin, "a\n"))
	ok(t, stdin.Close())
	equal(t, must(job.Wait(ctx, nil)).Stdout, "a\nb\nc\n")
	equal(t, must(job.Wait(ctx, &sk.WaitOptions{Offset: 4})).Stdout, "c\n")
	equal(t, must(job.Refresh(ctx)).OutputBytes, 6)
	equal(t, must(box.ListCommands(ctx))[0].ID, job.ID)
	is(t, errorOf(io.WriteString(stdin, "late")), sk.ErrStdinClosed)
}

func TestAWaitSaysWhenTheBeginningIsGone(t *testing.T) {
	box := newSandbox(t)
	job := must(box.Spawn(ctx, sk.Cmd{Script: "head -c 70000000 /dev/zero; echo end"}))
	equal(t, becomes(func() bool { return must(job.Refresh(ctx)).Result != nil }), true)
	result := must(job.Wait(ctx, nil))
	equal(t, []bool{result.Truncated, strings.HasSuffix(result.Stdout, "end\n")}, []bool{true, true})
	is(t, errorOf(job.Wait(ctx, &sk.WaitOptions{Stdout: io.Discard})), sk.ErrOffsetOutOfRange)
}

func TestSignalsAndTerminals(t *testing.T) {
	box := newSandbox(t)
	sleep := sk.Cmd{Argv: []string{"sleep", "600"}}
	job := must(box.Spawn(ctx, sleep))
	ok(t, job.Signal(ctx, 10))
	equal(t, must(job.Wait(ctx, nil)).Signal, 10)
	job = must(box.Spawn(ctx, sleep))
	ok(t, job.Kill(ctx))
	equal(t, job.Info().GetResult().GetOutcome(), sk.OutcomeCancelled)

	equal(t, must(box.Exec(ctx, sk.Cmd{Script: "stty size", Terminal: &sk.Terminal{}})).Stdout, "24 80\r\n")
	for _, input := range []io.Reader{strings.NewReader("a\n"), iotest.HalfReader(strings.NewReader("a\n"))} {
		ok(t, must(box.Exec(ctx, sk.Cmd{Script: "cat", Stdin: input, Terminal: &sk.Terminal{}, Timeout: 10 * time.Second})).Err())
	}
	job = must(box.Spawn(ctx, sk.Cmd{Script: "read; stty size", Terminal: &sk.Terminal{}}))
	ok(t, job.Resize(ctx, sk.Terminal{Rows: 5, Columns: 7}))
	must(io.WriteString(job.Stdin(ctx), "\n"))
	equal(t, strings.TrimSpace(must(job.Wait(ctx, nil)).Stdout), "5 7")
}

func TestASessionHasItsOwnState(t *testing.T) {
	box := newSandbox(t)
	session := must(box.CreateSession(ctx, &sk.SessionOptions{Dir: "/tmp", Env: map[string]string{"A": "a"}}))
	must(session.Exec(ctx, sk.Cmd{Script: "B=b"}))
	again := must(box.GetSession(ctx, session.ID))
	equal(t, must(again.Exec(ctx, sk.Cmd{Script: "echo $A$B $PWD"})).Stdout, "ab /tmp\n")
	equal(t, run(t, box, "echo $A$B"), "\n")
	equal(t, []int{len(must(box.ListSessions(ctx))), len(must(session.ListCommands(ctx)))}, []int{2, 2})
	ok(t, session.Delete(ctx))
	ok(t, session.Delete(ctx))
	is(t, errorOf(box.GetSession(ctx, session.ID)), sk.ErrSessionNotFound)
}

func TestCells(t *testing.T) {
	box := newSandbox(t)
	ok(t, must(box.RunCode(ctx, "x = 21", nil)).Err())
	result := must(box.RunCode(ctx, "print('hi')\nx * 2", nil))
	equal(t, []string{result.Text(sk.CodeStdout), result.Text(sk.CodeValue)}, []string{"hi\n", "42"})
	picture := "class Picture:\n  def _repr_png_(self): return b'png'\ndisplay(Picture())"
	equal(t, must(box.RunCode(ctx, picture, nil)).Images(), [][]byte{[]byte("png")})
	raised := must(box.RunCode(ctx, "1 / 0", nil))
	equal(t, raised.Err().Error(), `sandkeeper: the cell raised "ZeroDivisionError: division by zero"`)
	equal(t, must(box.RunCode(ctx, "while 1: pass", &sk.CodeOptions{Timeout: 50 * time.Millisecond})).Outcome, sk.OutcomeTimedOut)

	stop := &sk.CodeOptions{OnOutput: func(sk.CodeOutput) error { return errBroken }}
	is(t, errorOf(box.RunCode(ctx, "import time; print(flush=True); time.sleep(600)", stop)), errBroken)
	equal(t, must(box.RunCode(ctx, "x", nil)).Text(sk.CodeValue), "21")
}

func TestOneHandleServesManyGoroutines(t *testing.T) {
	box := newSandbox(t)
	ok(t, box.Stop(ctx, nil))
	var group sync.WaitGroup
	for number := range 16 {
		group.Go(func() {
			name := fmt.Sprint(number)
			must(0, box.Files.WriteFile(ctx, name, []byte(name), 0))
			cmd := sk.Cmd{Argv: []string{"cat", name, "-"}, Stdin: iotest.OneByteReader(strings.NewReader("!!"))}
			equal(t, must(box.Exec(ctx, cmd)).Stdout, name+"!!")
			equal(t, must(box.Refresh(ctx)).State, sk.StateRunning)
		})
	}
	group.Wait()
}
