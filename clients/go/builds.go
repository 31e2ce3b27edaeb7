package sandkeeper

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"unicode/utf8"

	"sandkeeper/internal/archive"
	pb "sandkeeper/sandkeeperv1"
)

const (
	// A server that restarts loses its contexts, and a balancer may send the two calls to different servers.
	maxContextUploads = 8
	// A repeat says the same things again, which is no progress: a step that always breaks must end the build.
	maxBuildInterruptions = 8
)

// BuildOptions are the options of [Client.Build].
type BuildOptions struct {
	// SnapshotID names the result, which replaces an earlier build's. Without it, the same build gives the
	// same snapshot.
	SnapshotID string
	Labels     map[string]string
	// Dockerfile is a path like any other. The default is the file of that name in the directory.
	Dockerfile string
	// Args are the values for ARG.
	Args map[string]string
	// Target is the stage to build. The default is the last.
	Target string
	// NoCache runs every step again.
	NoCache bool
	// Output gets the build's log. After a lost connection it gets the log's beginning again.
	Output io.Writer

	// These say where the steps run, as in [SandboxOptions], but the default is [NetworkPublic].
	Provider     string
	Resources    Resources
	Network      NetworkMode
	AllowedHosts []string
}

// Build makes a snapshot from a directory and its Dockerfile. Steps that have not changed do not run.
// A step that fails is [ErrBuildFailed].
func (c *Client) Build(ctx context.Context, directory string, options *BuildOptions) (snapshot *Snapshot, err error) {
	o := orDefaults(options)
	dockerfile, exclusions, err := readRecipe(directory, o.Dockerfile)
	if err != nil {
		return nil, err
	}
	request := &pb.BuildSnapshotRequest{
		SnapshotId: o.SnapshotID,
		Labels:     o.Labels,
		Dockerfile: dockerfile,
		BuildArgs:  o.Args,
		Target:     o.Target,
		NoCache:    o.NoCache,
		Spec: &pb.SandboxSpec{
			Provider:  o.Provider,
			Resources: o.Resources.message(),
			Network:   cmp.Or(network(o.Network, o.AllowedHosts), &pb.Network{Mode: NetworkPublic}),
		},
	}
	log := &buildLog{sink: o.Output}
	for range maxContextUploads {
		if request.ContextId, err = c.uploadContext(ctx, directory, exclusions); err != nil {
			return nil, err
		}
		if snapshot, err = c.followBuild(ctx, request, log); !errors.Is(err, ErrBuildContextNotFound) {
			break
		}
	}
	return snapshot, err
}

// readRecipe follows Docker: NAME.dockerignore beside the Dockerfile comes before the directory's .dockerignore.
func readRecipe(directory, path string) (dockerfile string, exclusions archive.Exclusions, err error) {
	if info, err := os.Stat(directory); err != nil {
		return "", exclusions, err
	} else if !info.IsDir() {
		return "", exclusions, invalid("%s is not a directory; name the one that the Dockerfile copies from", directory)
	}
	candidates := []string{path}
	if path == "" {
		candidates = []string{filepath.Join(directory, "Dockerfile"), filepath.Join(directory, "dockerfile")}
	}
	path, text, err := readFirst(candidates...)
	if err != nil {
		return "", exclusions, err
	}
	for i, line := range bytes.Split(text, []byte("\n")) {
		if !utf8.Valid(line) {
			return "", exclusions, invalid("%s, line %d: the file is not UTF-8", path, i+1)
		}
	}
	path, patterns, err := readFirst(path+".dockerignore", filepath.Join(directory, ".dockerignore"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", exclusions, err
	}
	if exclusions, err = archive.DockerExclusions(string(patterns)); err != nil {
		return "", exclusions, invalid("%s: %v", path, err)
	}
	return string(text), exclusions, nil
}

// readFirst reads the first of the files that exists. If none does, the error is the first one's.
func readFirst(paths ...string) (path string, data []byte, missing error) {
	for _, path := range paths {
		data, err := os.ReadFile(path)
		if !errors.Is(err, fs.ErrNotExist) {
			return path, data, err
		}
		missing = cmp.Or(missing, err)
	}
	return "", nil, missing
}

func (c *Client) uploadContext(ctx context.Context, directory string, exclusions archive.Exclusions) (id string, err error) {
	rpc := uploadRPC[pb.UploadBuildContextRequest, pb.UploadBuildContextResponse]{
		open: c.Sandboxes.UploadBuildContext,
		data: func(data []byte) *pb.UploadBuildContextRequest {
			return &pb.UploadBuildContextRequest{Message: &pb.UploadBuildContextRequest_Data{Data: data}}
		},
		commit: &pb.UploadBuildContextRequest{Message: &pb.UploadBuildContextRequest_Commit{Commit: &pb.Commit{}}},
	}
	response, err := rpc.sendDirectory(ctx, c, directory, exclusions, nil)
	return response.GetContextId(), err
}

func (c *Client) followBuild(ctx context.Context, request *pb.BuildSnapshotRequest, log *buildLog) (*Snapshot, error) {
	retries := c.retries()
	retries.maxInterruptions = maxBuildInterruptions
	for response, err := range newStream(ctx, retries, c.Sandboxes.BuildSnapshot, request).all {
		switch message := response.GetMessage().(type) {
		case *pb.BuildSnapshotResponse_Step:
			err = log.beginStep(message.Step)
		case *pb.BuildSnapshotResponse_Output:
			err = log.write(string(message.Output))
		case *pb.BuildSnapshotResponse_Snapshot:
			return message.Snapshot, log.endLine()
		}
		if err != nil {
			return nil, err
		}
	}
	return nil, endedEarlyError()
}

// buildLog writes each step's heading on a line of its own, between the steps' output.
type buildLog struct {
	sink    io.Writer
	midLine bool
}

func (l *buildLog) beginStep(step *pb.BuildStep) error {
	heading := fmt.Sprintf("[%d/%d] %s", step.GetNumber(), step.GetCount(), step.GetInstruction())
	if step.GetCached() {
		heading += " (cached)"
	}
	if err := l.endLine(); err != nil {
		return err
	}
	return l.write(heading + "\n")
}

func (l *buildLog) endLine() error {
	if !l.midLine {
		return nil
	}
	return l.write("\n")
}

func (l *buildLog) write(text string) error {
	if l.sink == nil || text == "" {
		return nil
	}
	l.midLine = text[len(text)-1] != '\n'
	_, err := io.WriteString(l.sink, text)
	return err
}
