package sandkeeper

import (
	"context"
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	pb "sandkeeper/sandkeeperv1"
)

// refuseIfIgnored fails if the server is from the first release, and the request has an option that is newer.
// Protobuf skips the fields that it does not know, so that server would start a sandbox without its mounts, or
// run a grader in the agent's own shell, and report success.
func (c *connection) refuseIfIgnored(ctx context.Context, request proto.Message) error {
	if c.knowsNewerOptions.Load() {
		return nil
	}
	options := newerOptions(request)
	if len(options) == 0 {
		return nil
	}
	getInfo := pb.NewSandboxServiceClient(c.channel).GetServerInfo
	server, err := call(ctx, &retries{conn: c, patience: c.retryFor}, getInfo, &pb.GetServerInfoRequest{})
	if err != nil {
		return err
	}
	if server.GetLimits().GetMaxMounts() == 0 { // Every later release reports this limit.
		return &Error{Code: codes.FailedPrecondition, Reason: ErrServerOutdated, Message: fmt.Sprintf(
			"the server at %s is older than this SDK, and would ignore %s; upgrade it",
			c.channel.Target(), strings.Join(options, " and "))}
	}
	c.knowsNewerOptions.Store(true)
	return nil
}

// newerOptions names those that the request uses.
func newerOptions(request proto.Message) (names []string) {
	note := func(name string, isUsed bool) {
		if isUsed {
			names = append(names, name)
		}
	}
	if r, ok := request.(interface{ GetNoWake() bool }); ok {
		note("NoWake", r.GetNoWake())
	}
	if r, ok := request.(interface{ GetSpec() *pb.SandboxSpec }); ok {
		note("Mounts", len(r.GetSpec().GetMounts()) > 0)
		note("Credentials", len(r.GetSpec().GetCredentials()) > 0)
		note("Sudo", r.GetSpec().GetSudo())
	}
	if r, ok := request.(interface{ GetCommand() *pb.CommandSpec }); ok {
		note("CleanEnv", r.GetCommand().GetCleanEnv())
	}
	switch r := request.(type) {
	case *pb.StartCommandRequest:
		note("Service", r.GetService())
	case *pb.UpdateSandboxRequest:
		note("Credentials", len(r.GetCredentials()) > 0)
	case *pb.ListDirectoryRequest:
		note("Depth", r.GetDepth() > 1)
	}
	return names
}
