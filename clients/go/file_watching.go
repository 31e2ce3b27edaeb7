package sandkeeper

import (
	"context"
	"io"
	"iter"
	"sync/atomic"

	pb "sandkeeper/sandkeeperv1"
)

// FileChangeKind is what happened to a path. A rename is a removal and a creation.
type FileChangeKind string

// The values of [FileChangeKind].
const (
	FileCreated  FileChangeKind = "created"
	FileModified FileChangeKind = "modified"
	FileRemoved  FileChangeKind = "removed"
	// FileOverflow says that changes were missed, as after a lost connection. List the directory again.
	FileOverflow FileChangeKind = "overflow"
)

var fileChangeKinds = map[pb.FileChangeKind]FileChangeKind{
	pb.FileChangeKind_FILE_CHANGE_KIND_CREATED:  FileCreated,
	pb.FileChangeKind_FILE_CHANGE_KIND_MODIFIED: FileModified,
	pb.FileChangeKind_FILE_CHANGE_KIND_REMOVED:  FileRemoved,
}

// FileChange is a change in a watched directory.
type FileChange struct {
	Path string
	Kind FileChangeKind
}

// WatchOptions are the options of [Files.Watch].
type WatchOptions struct {
	// Recursive watches the directories below too, and those that are made later.
	Recursive bool
}

// FileWatcher is a watch on a directory. One goroutine at a time may read it, and any may close it.
type FileWatcher struct {
	path      string
	responses *stream[pb.WatchFilesResponse]
	closed    atomic.Bool
}

// Watch returns once every later change in a directory will be reported. The caller must close the watcher.
func (f *Files) Watch(ctx context.Context, path string, options *WatchOptions) (*FileWatcher, error) {
	request := &pb.WatchFilesRequest{
		SandboxId: f.sandboxID, User: f.user, Path: remotePath(path), Recursive: orDefaults(options).Recursive,
	}
	responses := newStream(ctx, f.client.retries(), f.client.Files.WatchFiles, request)
	for {
		response, err := responses.receive()
		if err == io.EOF {
			err = endedEarlyError()
		}
		if err != nil {
			responses.close()
			return nil, err
		}
		if response.GetReady() != nil {
			return &FileWatcher{path: request.Path, responses: responses}, nil
		}
	}
}

// Changes yields the changes until the directory goes or the watcher is closed.
// After a break from the loop, another loop goes on where it was.
func (w *FileWatcher) Changes() iter.Seq2[FileChange, error] {
	return func(yield func(FileChange, error) bool) {
		for !w.closed.Load() {
			response, err := w.responses.receive()
			if err != nil {
				if wasClosed := w.closed.Swap(true); !wasClosed && err != io.EOF {
					yield(FileChange{}, err)
				}
				w.responses.close()
				return
			}
			var change FileChange
			switch message := response.GetMessage().(type) {
			case *pb.WatchFilesResponse_Change:
				change = FileChange{Path: message.Change.GetPath(), Kind: fileChangeKinds[message.Change.GetKind()]}
			// A second "ready" follows a lost connection.
			case *pb.WatchFilesResponse_Overflow, *pb.WatchFilesResponse_Ready:
				change = FileChange{Path: w.path, Kind: FileOverflow}
			default:
				continue
			}
			if !yield(change, nil) {
				return
			}
		}
	}
}

// Close ends the watch.
func (w *FileWatcher) Close() error {
	w.closed.Store(true)
	w.responses.close()
	return nil
}
