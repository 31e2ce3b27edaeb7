package sandkeeper

import (
	"cmp"
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"time"
)

const (
	forever = time.Duration(math.MaxInt64)
	// A call that is refused for room or for its rate is in effect queued, so it gets the default deadline.
	roomPatience = 15 * time.Minute
)

// retries is the back-off of one call. Its time starts again whenever the call makes progress.
type retries struct {
	conn *connection
	// patience is how long the call waits for a server that has gone away.
	patience time.Duration
	// failsWhenOverloaded is for a call that has a better remedy than waiting.
	failsWhenOverloaded bool
	// maxInterruptions, unless it is zero, is how often the call may break after making progress.
	maxInterruptions int
	// mayHaveArrived says whether the request may have taken effect before the latest error.
	mayHaveArrived bool

	failingSince, refusedSince time.Time
	interruptions              int
}

// retries is for a call that is safe to repeat.
func (c *Client) retries() *retries { return &retries{conn: c.conn, patience: c.conn.retryFor} }

// onlyIfRefused is for a call that is not safe to repeat, unless the server has said that it never began.
func (c *Client) onlyIfRefused() *retries { return &retries{conn: c.conn} }

// do runs attempt until it succeeds, or fails in a way that is not to be retried.
func (r *retries) do(ctx context.Context, attempt func() error) error {
	for {
		err := attempt()
		if err == nil {
			return nil
		}
		if err := r.wait(ctx, err); err != nil {
			return err
		}
	}
}

func (r *retries) progressed() {
	r.mayHaveArrived = true
	r.failingSince, r.refusedSince = time.Time{}, time.Time{}
}

// wasConnectedFor takes that time off the wait for the server. A unary call shows no progress, and without
// this a long one, such as a cell, would survive only its first break.
func (r *retries) wasConnectedFor(duration time.Duration) {
	if !r.failingSince.IsZero() {
		r.failingSince = r.failingSince.Add(duration)
	}
}

// wait returns nil when it is time for the next attempt, and otherwise the error that ends the call.
func (r *retries) wait(ctx context.Context, err error) error {
	failure, ok := errors.AsType[*Error](err)
	if !ok {
		return err
	}
	var pause time.Duration
	switch failure.Reason {
	case ErrOverloaded, ErrRateLimited:
		pause, ok = r.pauseForRoom(failure)
	case ErrConnectionFailed, ErrLinkLost, ErrProviderUnavailable, ErrShuttingDown, ErrStoreUnavailable:
		r.mayHaveArrived = true
		pause, ok = r.pauseForRecovery(failure)
	default:
		return err
	}
	if !ok {
		return err
	}
	select {
	case <-time.After(pause):
		return nil
	case <-r.conn.closed:
		return closedError()
	case <-ctx.Done():
		ended := contextError(ctx)
		ended.Message += " while retrying: " + failure.Message
		return ended
	}
}

// pauseForRoom has a wide jitter, because callers that were refused together would be refused together again.
func (r *retries) pauseForRoom(refusal *Error) (time.Duration, bool) {
	r.failingSince = time.Time{}
	refusedFor := elapsed(&r.refusedSince)
	pause := jittered(min(cmp.Or(refusal.RetryDelay, 250*time.Millisecond)+refusedFor/4, 4*time.Second), 0.25, 1.25)
	waits := r.conn.retryFor > 0 && refusedFor < roomPatience
	if refusal.Reason == ErrRateLimited {
		return max(pause, refusal.RetryDelay), waits
	}
	return pause, waits && !r.failsWhenOverloaded
}

func (r *retries) pauseForRecovery(failure *Error) (time.Duration, bool) {
	if r.failingSince.IsZero() {
		if r.interruptions++; r.maxInterruptions > 0 && r.interruptions > r.maxInterruptions {
			return 0, false
		}
	}
	failingFor := elapsed(&r.failingSince)
	pause := jittered(min(50*time.Millisecond+failingFor/2, 2*time.Second), 0.5, 1)
	return cmp.Or(failure.RetryDelay, pause), r.conn.answered.Load() && failingFor < r.patience
}

// elapsed starts the clock if it is not running yet.
func elapsed(since *time.Time) time.Duration {
	if since.IsZero() {
		*since = time.Now()
	}
	return time.Since(*since)
}

func jittered(pause time.Duration, least, most float64) time.Duration {
	return time.Duration(float64(pause) * (least + (most-least)*rand.Float64()))
}
