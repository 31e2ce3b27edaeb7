package sandkeeper

import (
	"context"
	"errors"
	"sync/atomic"

	"google.golang.org/protobuf/proto"

	pb "sandkeeper/sandkeeperv1"
)

const maxInstancesTried = 3

// target is a sandbox, and the instance of it that was last seen running.
type target struct {
	client    *Client
	sandboxID string
	// instanceID holds a string, which is empty while no instance is known to run.
	instanceID atomic.Value
}

// pinned sends a command so that it cannot run twice. ifInstanceID points at that field of send's request.
//
// A command's id makes a retry safe only while the sandbox remembers it, and a crash can lose that memory. So
// every attempt names the instance that it is meant for. When a first attempt finds another instance, nothing
// ran, and it is sent to the new one. When a retry does, the outcome is unknown, and the caller is told.
func (t *target) pinned(ctx context.Context, ifInstanceID *string, send func(*retries) error) (err error) {
	for range maxInstancesTried {
		if *ifInstanceID, err = t.runningInstance(ctx); err != nil {
			return err
		}
		retries := t.client.retries()
		if err = send(retries); !errors.Is(err, ErrInstanceChanged) {
			return err
		}
		t.instanceID.Store("")
		if retries.mayHaveArrived {
			break
		}
	}
	return err
}

func callPinned[Request proto.Message, Response any](
	ctx context.Context, t *target, rpc unaryRPC[Request, Response], request Request, ifInstanceID *string,
) (response Response, err error) {
	err = t.pinned(ctx, ifInstanceID, func(retries *retries) (err error) {
		response, err = call(ctx, retries, rpc, request)
		return err
	})
	return response, err
}

func (t *target) runningInstance(ctx context.Context) (string, error) {
	if id, _ := t.instanceID.Load().(string); id != "" {
		return id, nil
	}
	request := &pb.StartSandboxRequest{SandboxId: t.sandboxID, Wake: true}
	response, err := call(ctx, t.client.retries(), t.client.Sandboxes.StartSandbox, request)
	id := response.GetSandbox().GetInstanceId()
	t.instanceID.Store(id)
	return id, err
}
