package sandkeeper

import (
	"context"
	"errors"
	"io"
	"maps"
	"slices"

	pb "sandkeeper/sandkeeperv1"
)

// CreateSandbox creates a sandbox that lasts until it is destroyed, and waits until it runs.
//
// A sandbox that fails to start is kept, with its log, only if the options gave it an ID. If ctx ends first,
// the sandbox is destroyed in the background, unless there is an ID to find it by.
func (c *Client) CreateSandbox(ctx context.Context, options *SandboxOptions) (*Sandbox, error) {
	o := orDefaults(options)
	spec, err := o.spec()
	if err != nil {
		return nil, err
	}
	request := &pb.CreateSandboxRequest{SandboxId: idOrNew(o.ID), Spec: spec, Labels: o.Labels, NoWait: o.NoWait}
	response, err := call(ctx, c.retries(), c.Sandboxes.CreateSandbox, request)
	if err == nil {
		return c.sandbox(response.GetSandbox()), nil
	}
	if o.ID != "" { // It may name somebody else's sandbox.
		return nil, err
	}
	return nil, withCleanupFailure(err, c.discard(ctx, request.SandboxId, err))
}

// discard removes what a failed create may have left, since the caller never learns its id.
func (c *Client) discard(ctx context.Context, id string, failure error) error {
	if hasEnded(ctx, failure) {
		// The server undoes a create whose caller has gone, but not one whose answer was already on its way.
		c.conn.cleanUpInBackground(ctx, func(ctx context.Context) {
			_, _ = call(ctx, c.onlyIfRefused(), c.Sandboxes.DestroySandbox, &pb.DestroySandboxRequest{SandboxId: id})
		})
		return nil
	}
	// Any other error, even one about an argument, may come from the start, which leaves a failed sandbox.
	refusals := []Reason{ErrUnauthenticated, ErrReadOnlyKey, ErrRateLimited, ErrOverloaded}
	if Details(failure).Reason == "" || ignoring(failure, refusals...) == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, cleanupTime)
	defer cancel()
	return c.DestroySandbox(ctx, id)
}

// GetSandbox returns a handle on a sandbox that exists, without waking it.
func (c *Client) GetSandbox(ctx context.Context, id string) (*Sandbox, error) {
	response, err := call(ctx, c.retries(), c.Sandboxes.GetSandbox, &pb.GetSandboxRequest{SandboxId: id})
	if err != nil {
		return nil, err
	}
	return c.sandbox(response.GetSandbox()), nil
}

// SandboxFilter chooses the sandboxes that have all of Labels and are in one of States.
type SandboxFilter struct {
	Labels map[string]string
	States []SandboxState
}

// ListSandboxes returns handles on the sandboxes that match.
func (c *Client) ListSandboxes(ctx context.Context, filter *SandboxFilter) ([]*Sandbox, error) {
	f := orDefaults(filter)
	request := &pb.ListSandboxesRequest{Labels: f.Labels, States: f.States, PageSize: pageSize}
	return collect(paged(ctx, c, c.Sandboxes.ListSandboxes, request, &request.PageToken,
		func(page *pb.ListSandboxesResponse) []*Sandbox { return mapped(page.GetSandboxes(), c.sandbox) }))
}

// DestroySandbox removes whichever sandbox has the id. If none has, that is no error.
func (c *Client) DestroySandbox(ctx context.Context, id string) error {
	_, err := call(ctx, c.retries(), c.Sandboxes.DestroySandbox, &pb.DestroySandboxRequest{SandboxId: id})
	return err
}

// DestroySandboxes removes the sandboxes that have all the labels, of which there must be one, and returns
// their ids. If one cannot be removed, the others still are, and are returned with the error.
func (c *Client) DestroySandboxes(ctx context.Context, labels map[string]string) ([]string, error) {
	if len(labels) == 0 {
		return nil, invalid("labels is empty, and so would match every sandbox")
	}
	sandboxes, failures := c.ListSandboxes(ctx, &SandboxFilter{Labels: labels})
	var destroyed []string
	for _, sandbox := range sandboxes {
		err := sandbox.destroy(ctx)
		if err == nil {
			destroyed = append(destroyed, sandbox.ID)
			continue
		}
		failures = errors.Join(failures, err)
		if ctx.Err() != nil || errors.Is(err, ErrConnectionFailed) {
			break
		}
	}
	return destroyed, failures
}

// RunOnceOptions says where [Client.RunOnce] runs its command.
type RunOnceOptions struct {
	// Sandbox may have no ID, Labels or NoWait.
	Sandbox SandboxOptions
	// Files are written first, by path.
	Files map[string][]byte
}

// RunOnce runs one command in a throw-away sandbox, in one call that is not repeated after a lost connection.
// The files and the command's input must fit one request, and by default the last 256 KiB of each output
// are returned. The command may have no ID, writers or terminal.
func (c *Client) RunOnce(ctx context.Context, cmd Cmd, options *RunOnceOptions) (*ExecResult, error) {
	o := orDefaults(options)
	switch {
	case o.Sandbox.ID != "" || len(o.Sandbox.Labels) > 0 || o.Sandbox.NoWait:
		return nil, invalid("RunOnce's sandbox has no ID, Labels or NoWait; use CreateSandbox")
	case cmd.ID != "" || cmd.streamsOutput() || cmd.Terminal != nil || cmd.needsSpawn():
		return nil, invalid("RunOnce's command has no ID, Stdout, Stderr, Terminal, OpenStdin, Daemon or Service")
	}
	spec, err := o.Sandbox.spec()
	if err != nil {
		return nil, err
	}
	request := &pb.RunOnceRequest{Spec: spec, Command: cmd.spec(), MaxOutputBytes: int64(cmd.MaxOutputBytes)}
	if cmd.Stdin != nil {
		// One byte past the limit is enough to have the request refused.
		request.Command.Stdin, err = io.ReadAll(io.LimitReader(interruptible(ctx, cmd.Stdin), maxRequestBytes+1))
		if err != nil {
			return nil, err
		}
	}
	for _, path := range slices.Sorted(maps.Keys(o.Files)) {
		request.Files = append(request.Files, &pb.InputFile{Path: remotePath(path), Data: o.Files[path]})
	}
	response, err := call(ctx, c.onlyIfRefused(), c.Sandboxes.RunOnce, request)
	if err != nil {
		return nil, err
	}
	return capturedResult(response), nil
}

const maxRequestBytes = 4 << 20
