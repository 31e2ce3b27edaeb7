package sandkeeper

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// connection is what all the calls of one client share.
type connection struct {
	channel  *grpc.ClientConn
	retryFor time.Duration
	// Until the server has answered once, a failure to connect more likely means a wrong address.
	answered  atomic.Bool
	closed    chan struct{}
	closeOnce sync.Once
	// stopServer is set if the server is the client's own.
	stopServer func() error
}

func newConnection(channel *grpc.ClientConn, retryFor time.Duration) *connection {
	return &connection{channel: channel, retryFor: max(cmp.Or(retryFor, time.Minute), 0), closed: make(chan struct{})}
}

func (c *connection) close() error {
	c.closeOnce.Do(func() { close(c.closed) })
	err := c.channel.Close()
	if err == nil && c.stopServer != nil {
		return c.stopServer()
	}
	return err
}

// outcome turns what a stub returned into nil or an [*Error], and notes whether the server has answered.
func (c *connection) outcome(ctx context.Context, err error) error {
	if err == nil {
		c.answered.Store(true)
		return nil
	}
	received, details := status.Convert(err), Details(err)
	failure := &Error{
		Code:       received.Code(),
		Reason:     Reason(details.Reason),
		Message:    received.Message(),
		Metadata:   details.Metadata,
		RetryDelay: details.RetryDelay,
		received:   received,
	}
	switch {
	case failure.Reason != "":
		c.answered.Store(true)
	case c.isClosed():
		return closedError()
	case ctx.Err() != nil:
		return contextError(ctx)
	case failure.Code == codes.DeadlineExceeded:
		failure.Reason = ErrDeadlineExceeded
	// A server that shuts down cancels the calls that it still has.
	case failure.Code == codes.Unavailable, failure.Code == codes.Canceled:
		failure.Code, failure.Reason, failure.received = codes.Unavailable, ErrConnectionFailed, nil
		failure.Message = fmt.Sprintf(
			"no connection to %s; start sandkeeper-server, or check SANDKEEPER_ADDRESS and SANDKEEPER_CA_FILE (%s)",
			c.channel.Target(), failure.Message)
	}
	return failure
}

func (c *connection) isClosed() bool {
	select {
	case <-c.closed:
		return true
	default:
		return false
	}
}

const cleanupTime = 30 * time.Second

// forCleanup gives a context that has already ended some new time, since that is often why a clean-up runs.
func forCleanup(ctx context.Context) (context.Context, context.CancelFunc) {
	// A call can fail for its deadline a moment before the context says so.
	if deadline, has := ctx.Deadline(); ctx.Err() != nil || has && time.Until(deadline) < time.Second {
		return context.WithTimeout(context.WithoutCancel(ctx), cleanupTime)
	}
	return context.WithCancel(ctx)
}
