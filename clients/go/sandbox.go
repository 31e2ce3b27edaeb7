package sandkeeper

import (
	"context"
	"sync/atomic"
	"time"

	pb "sandkeeper/sandkeeperv1"
)

// Sandbox is an isolated Linux environment. Commands and file access wake it if it has stopped.
// Its commands and cells run in its default session.
type Sandbox struct {
	runner
	ID string
	// Files reads and writes its files.
	Files *Files

	uid  string
	info atomic.Pointer[SandboxInfo]
}

func (c *Client) sandbox(record *pb.Sandbox) *Sandbox {
	id := record.GetSandboxId()
	sandbox := &Sandbox{
		runner: runner{target: &target{client: c, sandboxID: id}},
		ID:     id,
		Files:  &Files{client: c, sandboxID: id},
		uid:    record.GetUid(),
	}
	sandbox.remember(record)
	return sandbox
}

// Info is the sandbox's spec and state, as of the last call that returned them. See [Sandbox.Refresh].
func (s *Sandbox) Info() *SandboxInfo { return s.info.Load() }

// Refresh reads the sandbox's state, without waking it.
func (s *Sandbox) Refresh(ctx context.Context) (*SandboxInfo, error) {
	request := &pb.GetSandboxRequest{SandboxId: s.ID}
	if err := s.observe(call(ctx, s.client.retries(), s.client.Sandboxes.GetSandbox, request)); err != nil {
		return nil, err
	}
	return s.Info(), nil
}

// Update replaces the settings that are given, whether or not the sandbox runs.
func (s *Sandbox) Update(ctx context.Context, changes SandboxChanges) error {
	request := changes.request()
	request.SandboxId, request.IfUid = s.ID, s.uid
	return s.observe(call(ctx, s.client.retries(), s.client.Sandboxes.UpdateSandbox, request))
}

// StartOptions are the options of [Sandbox.Start].
type StartOptions struct {
	// NoWait returns at once, which warms a sandbox ahead of need.
	NoWait bool
	// AllowRollback accepts older files if the latest are lost.
	AllowRollback bool
}

// Start wakes the sandbox.
func (s *Sandbox) Start(ctx context.Context, options *StartOptions) error {
	o := orDefaults(options)
	request := &pb.StartSandboxRequest{SandboxId: s.ID, NoWait: o.NoWait, AllowRollback: o.AllowRollback}
	return s.observe(call(ctx, s.client.retries(), s.client.Sandboxes.StartSandbox, request))
}

// StopOptions are the options of [Sandbox.Stop].
type StopOptions struct {
	// GracePeriod is the time from SIGTERM to SIGKILL: 5 s by default, and none with [Never].
	GracePeriod time.Duration
}

// Stop ends the sandbox's processes, and keeps its files and the state of its shells.
func (s *Sandbox) Stop(ctx context.Context, options *StopOptions) error {
	request := &pb.StopSandboxRequest{
		SandboxId: s.ID, IfUid: s.uid, GracePeriod: duration(orDefaults(options).GracePeriod),
	}
	return s.observe(call(ctx, s.client.retries(), s.client.Sandboxes.StopSandbox, request))
}

// Destroy removes the sandbox and its files, but never a later one with the same id. It may be repeated.
//
// It is made to be deferred: if ctx has ended, or has less than a second left, it takes up to 30 s of its own.
func (s *Sandbox) Destroy(ctx context.Context) error {
	ctx, cancel := forCleanup(ctx)
	defer cancel()
	return s.destroy(ctx)
}

func (s *Sandbox) destroy(ctx context.Context) error {
	request := &pb.DestroySandboxRequest{SandboxId: s.ID, IfUid: s.uid}
	_, err := call(ctx, s.client.retries(), s.client.Sandboxes.DestroySandbox, request)
	return ignoring(err, ErrUIDChanged)
}

// CheckHealth checks the sandbox now, without waking it.
func (s *Sandbox) CheckHealth(ctx context.Context) (*Health, error) {
	return call(ctx, s.client.retries(), s.client.Sandboxes.CheckSandboxHealth, &pb.CheckSandboxHealthRequest{SandboxId: s.ID})
}

// Usage measures what the sandbox uses, without waking it.
func (s *Sandbox) Usage(ctx context.Context) (*Usage, error) {
	return call(ctx, s.client.retries(), s.client.Sandboxes.GetSandboxUsage, &pb.GetSandboxUsageRequest{SandboxId: s.ID})
}

// ExposePort returns an unguessable URL for HTTP and WebSockets. Whoever knows it can use the port.
func (s *Sandbox) ExposePort(ctx context.Context, port int) (string, error) {
	request := &pb.ExposePortRequest{SandboxId: s.ID, Port: clamped(port)}
	response, err := call(ctx, s.client.retries(), s.client.Sandboxes.ExposePort, request)
	return response.GetUrl(), err
}

// UnexposePort withdraws a port's URL for good.
func (s *Sandbox) UnexposePort(ctx context.Context, port int) error {
	request := &pb.UnexposePortRequest{SandboxId: s.ID, Port: clamped(port)}
	_, err := call(ctx, s.client.retries(), s.client.Sandboxes.UnexposePort, request)
	return err
}

// WaitForPortOptions are the options of [Sandbox.WaitForPort].
type WaitForPortOptions struct {
	// HTTPPath waits until a GET of it has a status below 400, and not only for a connection.
	HTTPPath string
	// CommandID names the command that should serve the port. If that ends first, the error is
	// [ErrCommandExited], with the end of its output.
	CommandID string
}

// WaitForPort returns once the port accepts a connection. If ctx has no deadline, it waits for a minute.
// At the deadline, the error says how the last attempt failed.
func (s *Sandbox) WaitForPort(ctx context.Context, port int, options *WaitForPortOptions) error {
	if _, has := ctx.Deadline(); !has {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Minute)
		defer cancel()
	}
	o := orDefaults(options)
	request := &pb.WaitForPortRequest{SandboxId: s.ID, Port: clamped(port), HttpPath: o.HTTPPath, CommandId: o.CommandID}
	_, err := call(ctx, s.client.retries(), s.client.Sandboxes.WaitForPort, request)
	return err
}

// observe remembers the record in a call's response, if the call succeeded.
func (s *Sandbox) observe(response interface{ GetSandbox() *pb.Sandbox }, err error) error {
	if err == nil {
		s.remember(response.GetSandbox())
	}
	return err
}

func (s *Sandbox) remember(record *pb.Sandbox) {
	s.info.Store(record)
	s.instanceID.Store("")
	if state := record.GetState(); state == StateRunning || state == StateUnhealthy {
		s.instanceID.Store(record.GetInstanceId())
	}
}
