package sandkeeper

import (
	"context"
	"io"
	"time"

	pb "sandkeeper/sandkeeperv1"
)

// unaryOutputBytes is the most output for which Exec makes one unary call, which is a little faster.
const unaryOutputBytes = 256 << 10

// Cmd is a command to run. Set one of Script and Argv. The other fields hold for this command only.
type Cmd struct {
	// Script is bash text for the session's shell, which keeps its directory, variables and functions.
	Script string
	// Argv is a program and its arguments, which run with no shell, beside anything else.
	Argv []string

	// Stdin is the input, of any size. Without it, the input is at its end. If reading it fails, the command
	// is killed, so that it does not take a part for the whole. A Read that blocks is not waited for.
	Stdin io.Reader
	// Stdout and Stderr get the output as it comes, in place of the result. A slow writer slows the command,
	// and one that fails kills it. They are written from the caller's goroutine, and may be the same.
	Stdout, Stderr io.Writer
	// MaxOutputBytes is how much of the end of each output the result keeps; 64 MiB by default.
	MaxOutputBytes int
	// Terminal runs the command on a terminal of this size. All its output is then stdout. Its input stays
	// open, except that Exec types Ctrl-D at the end of a Stdin.
	Terminal *Terminal

	Env map[string]string
	// SecretEnv is as Env, but never stored, logged or returned.
	SecretEnv map[string]string
	Dir       string
	User      string
	// CleanEnv is for graders: none of the session's state or start-up files, and no PATH entry that a user
	// of the sandbox can write.
	CleanEnv bool
	// Timeout kills the command, with [OutcomeTimedOut] as its result. It does not count time in the queue.
	Timeout time.Duration
	// ID is generated if it is empty. Repeating a command with its ID gives its result again, and runs nothing.
	ID string

	// OpenStdin, for Spawn, keeps the input open for [Command.Stdin].
	OpenStdin bool
	// Daemon, for Spawn, lets the sandbox stop when it is otherwise idle.
	Daemon bool
	// Service, for Spawn, is a daemon that is started again after each wake and in forks, until it is killed.
	Service bool
}

// Terminal is the size of a terminal. The default is 24 rows of 80 columns.
type Terminal struct{ Rows, Columns int }

func (t *Terminal) message() *pb.Terminal {
	if t == nil {
		return nil
	}
	return &pb.Terminal{Rows: clamped(t.Rows), Columns: clamped(t.Columns)}
}

func (cmd Cmd) streamsOutput() bool { return cmd.Stdout != nil || cmd.Stderr != nil }
func (cmd Cmd) needsSpawn() bool    { return cmd.OpenStdin || cmd.Daemon || cmd.Service }

// spec leaves out the input.
func (cmd Cmd) spec() *pb.CommandSpec {
	if cmd.Script == "" && cmd.Argv == nil {
		// The API takes an empty script for a missing one. A blank one does nothing, as "" does in bash.
		cmd.Script = " "
	}
	return &pb.CommandSpec{
		Script:    cmd.Script,
		Argv:      cmd.Argv,
		Env:       cmd.Env,
		SecretEnv: cmd.SecretEnv,
		Cwd:       cmd.Dir,
		User:      cmd.User,
		Timeout:   duration(cmd.Timeout),
		CleanEnv:  cmd.CleanEnv,
	}
}

// runner runs commands and cells in one session, which is the default one if sessionID is empty.
type runner struct {
	*target
	sessionID string
}

// Exec runs a command to its end. One that fails is a result, not an error; see [ExecResult.Err].
// If ctx ends first, the command is killed.
func (r runner) Exec(ctx context.Context, cmd Cmd) (*ExecResult, error) {
	if cmd.needsSpawn() {
		return nil, invalid("OpenStdin, Daemon and Service are for Spawn, not Exec")
	}
	output, err := newCapture(cmd.Stdout, cmd.Stderr, cmd.MaxOutputBytes)
	if err != nil {
		return nil, err
	}
	// A terminal stays open after the input in a request. Only streamed input is followed by a Ctrl-D.
	spec, input := cmd.spec(), cmd.Stdin
	if cmd.Terminal == nil {
		if spec, input, err = splitInput(cmd); err != nil {
			return nil, err
		}
	}
	id := idOrNew(cmd.ID)
	if output.limit <= unaryOutputBytes && input == nil && !cmd.streamsOutput() && cmd.Terminal == nil {
		request := &pb.ExecRequest{
			SandboxId: r.sandboxID, SessionId: r.sessionID, CommandId: id, Command: spec, MaxOutputBytes: int64(output.limit),
		}
		response, err := callPinned(ctx, r.target, r.client.Sessions.Exec, request, &request.IfInstanceId)
		if err != nil {
			return nil, err
		}
		return capturedResult(response), nil
	}

	request := &pb.StreamExecRequest{
		SandboxId: r.sandboxID,
		SessionId: r.sessionID,
		CommandId: id,
		Command:   spec,
		OpenStdin: input != nil,
		Terminal:  cmd.Terminal.message(),
		// An older server ignores this, and sends the usual messages.
		AcceptWhole: !cmd.streamsOutput(),
	}
	var end *pb.CommandResult
	err = r.pinned(ctx, &request.IfInstanceId, func(retries *retries) (err error) {
		end, err = r.streamExec(ctx, retries, request, input, output)
		return err
	})
	if err != nil {
		return nil, err
	}
	return output.result(id, end), nil
}

func (r runner) streamExec(
	ctx context.Context, retries *retries, request *pb.StreamExecRequest, input io.Reader, output *capture,
) (*pb.CommandResult, error) {
	var feeding *feeder
	defer func() { feeding.stop() }()
	for response, err := range newStream(ctx, retries, r.client.Sessions.StreamExec, request).all {
		if err != nil {
			return nil, err
		}
		switch message := response.GetMessage().(type) {
		case *pb.StreamExecResponse_Started:
			if input != nil && feeding == nil {
				feeding = startFeeder(ctx, &Command{ID: request.CommandId, target: r.target}, input)
			}
		case *pb.StreamExecResponse_Output:
			request.Offset = message.Output.GetNextOffset()
			if err := output.add(message.Output); err != nil {
				return nil, err
			}
		case *pb.StreamExecResponse_Result:
			return message.Result, feeding.stop()
		case *pb.StreamExecResponse_Whole:
			for _, chunk := range message.Whole.GetOutput() {
				if err := output.add(chunk); err != nil {
					return nil, err
				}
			}
			return message.Whole.GetResult(), nil
		}
	}
	return nil, endedEarlyError()
}

// Spawn starts a command in the background, and returns once it has taken all of Stdin. The command then goes
// on whatever becomes of ctx. A script starts from a copy of the session's state.
//
// If ctx ends first, the command is killed, unless it has an ID to find it by and needs no more input.
func (r runner) Spawn(ctx context.Context, cmd Cmd) (*Command, error) {
	if cmd.streamsOutput() || cmd.MaxOutputBytes != 0 {
		return nil, invalid("Spawn reads no output; give Stdout, Stderr and MaxOutputBytes to the command's Wait")
	}
	spec, input, err := splitInput(cmd)
	if err != nil {
		return nil, err
	}
	if cmd.Service && input != nil {
		return nil, invalid("a service's Stdin is stored with it, so it must be a short strings.Reader or bytes.Reader")
	}
	request := &pb.StartCommandRequest{
		SandboxId: r.sandboxID,
		SessionId: r.sessionID,
		CommandId: idOrNew(cmd.ID),
		Command:   spec,
		OpenStdin: cmd.OpenStdin || input != nil,
		Terminal:  cmd.Terminal.message(),
		Daemon:    cmd.Daemon,
		Service:   cmd.Service,
	}
	var command *Command
	response, err := callPinned(ctx, r.target, r.client.Sessions.StartCommand, request, &request.IfInstanceId)
	if err == nil {
		command = r.command(response.GetCommand())
		if input != nil {
			err = command.feed(ctx, input, !cmd.OpenStdin && cmd.Terminal == nil)
		}
	}
	switch {
	case err == nil:
		return command, nil
	case hasEnded(ctx, err):
		// The command may have started. Nobody could find it without its id, nor give it the rest of its input.
		if cmd.ID == "" || input != nil {
			abandoned := &Command{ID: request.CommandId, target: r.target}
			r.client.conn.cleanUpInBackground(ctx, func(ctx context.Context) {
				_ = abandoned.kill(ctx, r.client.retries(), 0)
			})
		}
	case command != nil:
		err = withCleanupFailure(err, command.Kill(ctx))
	}
	return nil, err
}
