package sandkeeper

import (
	"context"
	"errors"
	"io"
	"strconv"
	"sync/atomic"

	pb "sandkeeper/sandkeeperv1"
)

// Command is a command in a sandbox. It goes on without this handle, and [Sandbox.GetCommand] gives another.
type Command struct {
	ID string

	*target
	info atomic.Pointer[CommandInfo]
}

func (t *target) command(record *pb.Command) *Command {
	command := &Command{ID: record.GetCommandId(), target: t}
	command.info.Store(record)
	return command
}

// GetCommand returns a handle on a command that the sandbox remembers.
func (s *Sandbox) GetCommand(ctx context.Context, id string) (*Command, error) {
	command := &Command{ID: id, target: s.target}
	if _, err := command.Refresh(ctx); err != nil {
		return nil, err
	}
	return command, nil
}

// ListCommands returns the commands of all sessions that the sandbox remembers, oldest first.
func (s *Sandbox) ListCommands(ctx context.Context) ([]*Command, error) { return s.listCommands(ctx) }

// ListCommands returns the session's commands that the sandbox remembers, oldest first.
func (s *Session) ListCommands(ctx context.Context) ([]*Command, error) { return s.listCommands(ctx) }

func (r runner) listCommands(ctx context.Context) ([]*Command, error) {
	request := &pb.ListCommandsRequest{SandboxId: r.sandboxID, SessionId: r.sessionID, PageSize: pageSize}
	return collect(paged(ctx, r.client, r.client.Sessions.ListCommands, request, &request.PageToken,
		func(page *pb.ListCommandsResponse) []*Command { return mapped(page.GetCommands(), r.command) }))
}

// Info is the command's record, as of the last call that returned it. See [Command.Refresh].
func (c *Command) Info() *CommandInfo { return c.info.Load() }

// Refresh reads the command's record.
func (c *Command) Refresh(ctx context.Context) (*CommandInfo, error) {
	request := &pb.GetCommandRequest{SandboxId: c.sandboxID, CommandId: c.ID}
	response, err := call(ctx, c.client.retries(), c.client.Sessions.GetCommand, request)
	if err == nil {
		c.info.Store(response.GetCommand())
	}
	return response.GetCommand(), err
}

// WaitOptions are the options of [Command.Wait].
type WaitOptions struct {
	// Stdout and Stderr get the output so far and then as it comes, in place of the result. They never slow
	// the command. If they fall behind what the sandbox keeps, the error is [ErrOffsetOutOfRange], and its
	// Metadata["offset"] is where to go on.
	Stdout, Stderr io.Writer
	// Offset is how many bytes to skip, counted over both outputs together.
	Offset int64
	// MaxOutputBytes is how much of the end of each output the result keeps; 64 MiB by default.
	MaxOutputBytes int
}

// Wait waits for the command's end, and returns the output that the sandbox still has.
// If ctx ends first, nothing is killed.
func (c *Command) Wait(ctx context.Context, options *WaitOptions) (*ExecResult, error) {
	o := orDefaults(options)
	request := &pb.StreamCommandRequest{SandboxId: c.sandboxID, CommandId: c.ID, Offset: o.Offset}
	for truncated := false; ; truncated = true {
		output, err := newCapture(o.Stdout, o.Stderr, o.MaxOutputBytes)
		if err != nil {
			return nil, err
		}
		output.truncated = truncated
		end, err := c.follow(ctx, request, output)
		if err == nil {
			return output.result(c.ID, end), nil
		}
		// A result may lack the beginning of the output, and says so. A writer must not be given a gap.
		firstKept, _ := strconv.ParseInt(Details(err).Metadata["offset"], 10, 64)
		if !errors.Is(err, ErrOffsetOutOfRange) || firstKept <= request.Offset || o.Stdout != nil || o.Stderr != nil {
			return nil, err
		}
		request.Offset = firstKept
	}
}

func (c *Command) follow(ctx context.Context, request *pb.StreamCommandRequest, output *capture) (*pb.CommandResult, error) {
	for response, err := range newStream(ctx, c.client.retries(), c.client.Sessions.StreamCommand, request).all {
		if err != nil {
			return nil, err
		}
		switch message := response.GetMessage().(type) {
		case *pb.StreamCommandResponse_Output:
			request.Offset = message.Output.GetNextOffset()
			if err := output.add(message.Output); err != nil {
				return nil, err
			}
		case *pb.StreamCommandResponse_Result:
			return message.Result, nil
		}
	}
	return nil, endedEarlyError()
}

// Resize changes the size of the command's terminal.
func (c *Command) Resize(ctx context.Context, size Terminal) error {
	request := &pb.ResizeTerminalRequest{
		SandboxId: c.sandboxID, CommandId: c.ID, Rows: clamped(size.Rows), Columns: clamped(size.Columns),
	}
	_, err := call(ctx, c.client.retries(), c.client.Sessions.ResizeTerminal, request)
	return err
}

// Kill ends the command and its descendants, with SIGTERM and then SIGKILL, and waits for that.
// Like [Sandbox.Destroy], it works even after ctx has ended.
func (c *Command) Kill(ctx context.Context) error {
	ctx, cancel := forCleanup(ctx)
	defer cancel()
	return c.kill(ctx, c.client.retries(), 0)
}

// Signal sends the Linux signal of that number to the command and its descendants, and does not wait.
func (c *Command) Signal(ctx context.Context, number int) error {
	if number < 1 {
		return invalid("a signal's number must be at least 1, and is %d; to end the command, use Kill", number)
	}
	return c.kill(ctx, c.client.onlyIfRefused(), number)
}

func (c *Command) kill(ctx context.Context, retries *retries, signal int) error {
	request := &pb.KillCommandRequest{SandboxId: c.sandboxID, CommandId: c.ID, Signal: clamped(signal)}
	response, err := call(ctx, retries, c.client.Sessions.KillCommand, request)
	if err == nil {
		c.info.Store(response.GetCommand())
	}
	return err
}
