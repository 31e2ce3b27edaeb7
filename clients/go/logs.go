package sandkeeper

import (
	"cmp"
	"context"
	"iter"
	"math"
	"slices"

	pb "sandkeeper/sandkeeperv1"
)

// Logs returns the last tail lines of the sandbox's log, oldest first, without waking it.
func (s *Sandbox) Logs(ctx context.Context, tail int) ([]*LogEntry, error) {
	request := &pb.GetLogsRequest{SandboxId: s.ID, Tail: new(clamped(tail))}
	response, err := call(ctx, s.client.retries(), s.client.Sandboxes.GetLogs, request)
	return response.GetEntries(), err
}

// StreamLogsOptions are the options of [Sandbox.StreamLogs]. Set at most one of the first four.
type StreamLogsOptions struct {
	// Tail begins with this many of the last lines; 100 by default.
	Tail int
	// FromBeginning begins with the oldest line that is kept.
	FromBeginning bool
	// OnlyNew begins with the next line that is written.
	OnlyNew bool
	// Cursor begins after the entry that had it.
	Cursor string
	// NoFollow ends after the lines that exist now.
	NoFollow bool
}

// StreamLogs yields the log with no gap or repeat, across stops and wakes, until the sandbox is destroyed.
//
// With OnlyNew, the lines are those that follow this call, even if the loop comes later. Nothing stays open
// outside a loop. After a break, another loop over the same sequence goes on where it was.
func (s *Sandbox) StreamLogs(ctx context.Context, options *StreamLogsOptions) iter.Seq2[*LogEntry, error] {
	request, err := s.logsRequest(ctx, orDefaults(options))
	if err != nil {
		return failed[*LogEntry](err)
	}
	return func(yield func(*LogEntry, error) bool) {
		for response, err := range newStream(ctx, s.client.retries(), s.client.Sandboxes.StreamLogs, request).all {
			entry := response.GetEntry()
			if entry != nil {
				request.Tail, request.Cursor = nil, entry.GetCursor()
			}
			if (entry != nil || err != nil) && !yield(entry, err) {
				return
			}
		}
	}
}

// logsRequest finds a cursor first. Without one, a reconnection before the first line could skip lines.
func (s *Sandbox) logsRequest(ctx context.Context, o StreamLogsOptions) (*pb.StreamLogsRequest, error) {
	beginnings := []bool{o.Tail != 0, o.FromBeginning, o.OnlyNew, o.Cursor != ""}
	if given := slices.DeleteFunc(beginnings, func(isSet bool) bool { return !isSet }); len(given) > 1 {
		return nil, invalid("set at most one of Tail, FromBeginning, OnlyNew and Cursor")
	}
	request := &pb.StreamLogsRequest{SandboxId: s.ID, NoFollow: o.NoFollow, Cursor: o.Cursor}
	if o.Cursor != "" {
		return request, nil
	}
	request.Tail = new(int32(math.MaxInt32))
	if o.FromBeginning {
		return request, nil
	}
	newest, err := s.Logs(ctx, 1)
	switch {
	case len(newest) == 0:
	case o.OnlyNew:
		request.Tail, request.Cursor = nil, newest[0].GetCursor()
	default:
		request.Tail = new(clamped(cmp.Or(o.Tail, 100)))
	}
	return request, err
}
