package sandkeeper

import (
	"context"
	"crypto/sha256"
	"fmt"
	"sync"

	pb "sandkeeper/sandkeeperv1"
)

const maxForks = 256

// SnapshotOptions are the options of [Sandbox.CreateSnapshot].
type SnapshotOptions struct {
	// ID is generated if it is empty.
	ID     string
	Labels map[string]string
}

// CreateSnapshot saves the files without stopping the sandbox, for [Sandbox.Restore] or a new sandbox.
func (s *Sandbox) CreateSnapshot(ctx context.Context, options *SnapshotOptions) (*Snapshot, error) {
	o := orDefaults(options)
	request := &pb.CreateSnapshotRequest{SandboxId: s.ID, SnapshotId: idOrNew(o.ID), Labels: o.Labels}
	response, err := call(ctx, s.client.retries(), s.client.Sandboxes.CreateSnapshot, request)
	return response.GetSnapshot(), err
}

// Restore ends the processes, and puts back a snapshot's files and shell state. The id and URLs stay.
func (s *Sandbox) Restore(ctx context.Context, snapshotID string) error {
	request := &pb.RestoreSandboxRequest{SandboxId: s.ID, IfUid: s.uid, SnapshotId: snapshotID, RestoreId: newID()}
	return s.observe(call(ctx, s.client.retries(), s.client.Sandboxes.RestoreSandbox, request))
}

// ForkOptions are the options of [Sandbox.Fork].
type ForkOptions struct {
	// ID finds the same copies again, for as long as they exist.
	ID string
	// Labels are added to the source's.
	Labels map[string]string
}

// Fork makes running copies, with this sandbox's spec, secrets, files, shell state and services: all of them
// or none. They last until they are destroyed.
//
// If ctx ends first, the copies are destroyed in the background, unless there is an ID to find them by.
func (s *Sandbox) Fork(ctx context.Context, count int, options *ForkOptions) ([]*Sandbox, error) {
	if count < 1 {
		return nil, invalid("count must be at least 1, and is %d", count)
	}
	o := orDefaults(options)
	request := &pb.ForkSandboxRequest{SandboxId: s.ID, Count: clamped(count), ForkId: idOrNew(o.ID), Labels: o.Labels}
	response, err := call(ctx, s.client.retries(), s.client.Sandboxes.ForkSandbox, request)
	if err != nil {
		// The server undoes a fork whose caller has gone, but not one whose answer was already on its way.
		if o.ID == "" && hasEnded(ctx, err) {
			s.client.conn.cleanUpInBackground(ctx, func(ctx context.Context) { s.client.destroyCopies(ctx, request) })
		}
		return nil, err
	}
	return mapped(response.GetSandboxes(), s.client.sandbox), nil
}

// destroyCopies works out the copies' ids from the fork's, as docs/forks.md says.
func (c *Client) destroyCopies(ctx context.Context, fork *pb.ForkSandboxRequest) {
	digest := sha256.Sum256([]byte(`["` + fork.ForkId + `"]`))
	var destroys sync.WaitGroup
	for number := range min(fork.Count, maxForks) {
		request := &pb.DestroySandboxRequest{SandboxId: fmt.Sprintf("fork-%x-%d", digest[:10], number)}
		destroys.Go(func() { _, _ = call(ctx, c.onlyIfRefused(), c.Sandboxes.DestroySandbox, request) })
	}
	destroys.Wait()
}

// SnapshotFilter chooses the snapshots that were taken from SandboxID, if it is set, and have all of Labels.
type SnapshotFilter struct {
	SandboxID string
	Labels    map[string]string
}

// ListSnapshots returns the snapshots that match.
func (c *Client) ListSnapshots(ctx context.Context, filter *SnapshotFilter) ([]*Snapshot, error) {
	f := orDefaults(filter)
	request := &pb.ListSnapshotsRequest{SandboxId: f.SandboxID, Labels: f.Labels, PageSize: pageSize}
	return collect(paged(ctx, c, c.Sandboxes.ListSnapshots, request, &request.PageToken, (*pb.ListSnapshotsResponse).GetSnapshots))
}

// DeleteSnapshot deletes a snapshot. Sandboxes that were made from it keep their files.
func (c *Client) DeleteSnapshot(ctx context.Context, id string) error {
	_, err := call(ctx, c.onlyIfRefused(), c.Sandboxes.DeleteSnapshot, &pb.DeleteSnapshotRequest{SnapshotId: id})
	return err
}
