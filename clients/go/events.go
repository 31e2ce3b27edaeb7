package sandkeeper

import (
	"cmp"
	"context"
	"io"
	"iter"
	"math"

	pb "sandkeeper/sandkeeperv1"
)

// ListEventsOptions are the options of [Client.ListEvents].
type ListEventsOptions struct {
	// SandboxID, Types and Labels choose the events, where they are set. An event must have all the labels.
	SandboxID string
	Types     []string
	Labels    map[string]string
	// Cursor begins after the event that had it.
	Cursor string
	// Limit ends the list early. Zero is no limit.
	Limit int
	// NewestFirst goes backwards in time.
	NewestFirst bool
}

// ListEvents yields the events so far, which it fetches page by page.
func (c *Client) ListEvents(ctx context.Context, options *ListEventsOptions) iter.Seq2[*Event, error] {
	o := orDefaults(options)
	return func(yield func(*Event, error) bool) {
		request := &pb.ListLifecycleEventsRequest{
			SandboxId: o.SandboxID, EventTypes: o.Types, Labels: o.Labels, Cursor: o.Cursor, NewestFirst: o.NewestFirst,
		}
		for wanted := cmp.Or(o.Limit, math.MaxInt); ; {
			request.Limit = clamped(min(wanted, pageSize))
			page, err := call(ctx, c.retries(), c.Sandboxes.ListLifecycleEvents, request)
			if err != nil {
				yield(nil, err)
				return
			}
			for _, event := range page.GetEvents() {
				if !yield(event, nil) {
					return
				}
			}
			if wanted -= len(page.GetEvents()); wanted <= 0 || !page.GetHasMore() {
				return
			}
			request.Cursor = page.GetNextCursor()
		}
	}
}

// StreamEventsOptions are the options of [Client.StreamEvents].
type StreamEventsOptions struct {
	// SandboxID, Types and Labels choose the events, where they are set. An event must have all the labels.
	SandboxID string
	Types     []string
	Labels    map[string]string
	// Cursor begins after the event that had it.
	Cursor string
	// FromBeginning begins with the oldest event that is kept, unless there is a Cursor.
	FromBeginning bool
	// OnCursor is told where another process would go on: after the loop has dealt with each event, and from
	// time to time while none matches, so that a saved cursor does not expire.
	OnCursor func(cursor string)
}

// StreamEvents yields events as they happen, with no gap or repeat, however long the server is away.
//
// By default the events are those that follow this call, even if the loop comes later. Nothing stays open
// outside a loop. After a break, another loop over the same sequence goes on where it was.
func (c *Client) StreamEvents(ctx context.Context, options *StreamEventsOptions) iter.Seq2[*Event, error] {
	o := orDefaults(options)
	request := &pb.WatchLifecycleEventsRequest{
		SandboxId:     o.SandboxID,
		EventTypes:    o.Types,
		Labels:        o.Labels,
		Cursor:        o.Cursor,
		FromBeginning: o.FromBeginning && o.Cursor == "",
	}
	watch := func() *stream[pb.WatchLifecycleEventsResponse] {
		return newStream(ctx, &retries{conn: c.conn, patience: forever}, c.Sandboxes.WatchLifecycleEvents, request)
	}
	if request.Cursor == "" && !request.FromBeginning {
		// A watch's first message is a keep-alive with the present cursor.
		responses := watch()
		first, err := responses.receive()
		responses.close()
		if err == io.EOF {
			err = endedEarlyError()
		}
		if err != nil {
			return failed[*Event](err)
		}
		request.Cursor = first.GetCursor()
	}
	return func(yield func(*Event, error) bool) {
		for response, err := range watch().all {
			if err != nil {
				yield(nil, err)
				return
			}
			request.Cursor, request.FromBeginning = response.GetCursor(), false
			if event := response.GetEvent(); event != nil && !yield(event, nil) {
				return
			}
			if o.OnCursor != nil {
				o.OnCursor(request.Cursor)
			}
		}
	}
}
