package sandkeeper

import (
	"context"
	"errors"
	"io"
	"iter"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/proto"
)

const pageSize = 1000

type unaryRPC[Request, Response any] = func(context.Context, Request, ...grpc.CallOption) (Response, error)

// call makes a unary call, and repeats it as far as retries allows.
func call[Request proto.Message, Response any](
	ctx context.Context, retries *retries, rpc unaryRPC[Request, Response], request Request,
) (response Response, err error) {
	retries.conn.applyNoWake(request)
	if err := retries.conn.refuseIfIgnored(ctx, request); err != nil {
		return response, err
	}
	err = retries.do(ctx, func() (err error) {
		var server peer.Peer
		began := time.Now()
		response, err = rpc(ctx, request, grpc.Peer(&server))
		err = retries.conn.outcome(ctx, err)
		if server.Addr != nil && (errors.Is(err, ErrConnectionFailed) || errors.Is(err, ErrShuttingDown)) {
			retries.wasConnectedFor(time.Since(began))
		}
		return err
	})
	return response, err
}

// paged yields the items of every page. pageToken points at that field of the request.
func paged[Request proto.Message, Page interface{ GetNextPageToken() string }, Item any](
	ctx context.Context, c *Client, rpc unaryRPC[Request, Page], request Request, pageToken *string, items func(Page) []Item,
) iter.Seq2[Item, error] {
	return func(yield func(Item, error) bool) {
		for *pageToken = ""; ; {
			page, err := call(ctx, c.retries(), rpc, request)
			if err != nil {
				yield(*new(Item), err)
				return
			}
			for _, item := range items(page) {
				if !yield(item, nil) {
					return
				}
			}
			if *pageToken = page.GetNextPageToken(); *pageToken == "" {
				return
			}
		}
	}
}

func collect[Item any](items iter.Seq2[Item, error]) ([]Item, error) {
	var all []Item
	for item, err := range items {
		if err != nil {
			return nil, err
		}
		all = append(all, item)
	}
	return all, nil
}

func mapped[From, To any](items []From, convert func(From) To) []To {
	converted := make([]To, len(items))
	for i, item := range items {
		converted[i] = convert(item)
	}
	return converted
}

// stream is a streaming call that sends its request again after a break. Its reader keeps the position in
// that request up to date. Another goroutine may close it while one receives.
type stream[Response any] struct {
	ctx     context.Context
	close   context.CancelFunc
	retries *retries
	request proto.Message
	open    func() (grpc.ServerStreamingClient[Response], error)
	current grpc.ServerStreamingClient[Response]
}

// newStream makes no call before the first receive.
func newStream[Request proto.Message, Response any](
	ctx context.Context, retries *retries, rpc unaryRPC[Request, grpc.ServerStreamingClient[Response]], request Request,
) *stream[Response] {
	retries.conn.applyNoWake(request)
	ctx, cancel := context.WithCancel(ctx)
	open := func() (grpc.ServerStreamingClient[Response], error) { return rpc(ctx, proto.CloneOf(request)) }
	return &stream[Response]{ctx: ctx, close: cancel, retries: retries, request: request, open: open}
}

// receive returns [io.EOF] when the server has ended the stream.
func (s *stream[Response]) receive() (response *Response, err error) {
	if s.current == nil {
		if err := s.retries.conn.refuseIfIgnored(s.ctx, s.request); err != nil {
			return nil, err
		}
	}
	err = s.retries.do(s.ctx, func() (err error) {
		if s.current == nil {
			s.current, err = s.open()
		}
		if err == nil {
			response, err = s.current.Recv()
		}
		if err == io.EOF {
			return err
		}
		if err != nil {
			s.current = nil
		}
		return s.retries.conn.outcome(s.ctx, err)
	})
	if err == nil {
		s.retries.progressed()
	}
	return response, err
}

// all yields the responses, and closes the stream when the loop ends.
func (s *stream[Response]) all(yield func(*Response, error) bool) {
	defer s.close()
	for {
		response, err := s.receive()
		if err == io.EOF || !yield(response, err) || err != nil {
			return
		}
	}
}

// failed is a sequence that has only an error.
func failed[Item any](err error) iter.Seq2[Item, error] {
	return func(yield func(Item, error) bool) { yield(*new(Item), err) }
}
