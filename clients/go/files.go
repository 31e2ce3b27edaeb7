package sandkeeper

import (
	"cmp"
	"context"
	"io/fs"
	"time"

	pb "sandkeeper/sandkeeperv1"
)

const directoryPageSize = 10_000

// Files is a sandbox's file system. Relative paths begin at its workdir.
type Files struct {
	client    *Client
	sandboxID string
	user      string
}

// AsUser returns the same files with another user's permissions. The empty name is the sandbox's user.
func (f *Files) AsUser(user string) *Files {
	return &Files{client: f.client, sandboxID: f.sandboxID, user: user}
}

// FileInfo describes a path in a sandbox.
type FileInfo struct {
	// Name is the last part of Path, which is absolute. In both, a byte that is not UTF-8 is written as U+FFFD
	// and two hex digits, and every method accepts it so.
	Name, Path string
	Size       int64
	// Mode has the permissions and the type. A FIFO, a socket or a device is [fs.ModeIrregular].
	Mode          fs.FileMode
	ModTime       time.Time
	UID, GID      uint32
	SymlinkTarget string
}

// IsDir says whether it is a directory.
func (i FileInfo) IsDir() bool { return i.Mode.IsDir() }

var fileTypes = map[pb.FileType]fs.FileMode{
	pb.FileType_FILE_TYPE_DIRECTORY: fs.ModeDir,
	pb.FileType_FILE_TYPE_SYMLINK:   fs.ModeSymlink,
	pb.FileType_FILE_TYPE_OTHER:     fs.ModeIrregular,
}

func fileInfo(message *pb.FileInfo) FileInfo {
	if message == nil {
		return FileInfo{}
	}
	return FileInfo{
		Name:          message.GetName(),
		Path:          message.GetPath(),
		Size:          message.GetSize(),
		Mode:          fileMode(message.GetMode()) | fileTypes[message.GetType()],
		ModTime:       message.GetModifyTime().AsTime(),
		UID:           message.GetUid(),
		GID:           message.GetGid(),
		SymlinkTarget: message.GetSymlinkTarget(),
	}
}

// Stat describes a path, and follows a symlink.
func (f *Files) Stat(ctx context.Context, path string) (FileInfo, error) {
	return f.stat(ctx, path, true)
}

// Lstat describes a path, and does not follow a symlink.
func (f *Files) Lstat(ctx context.Context, path string) (FileInfo, error) {
	return f.stat(ctx, path, false)
}

func (f *Files) stat(ctx context.Context, path string, follow bool) (FileInfo, error) {
	request := &pb.StatFileRequest{SandboxId: f.sandboxID, User: f.user, Path: remotePath(path), FollowSymlinks: follow}
	response, err := call(ctx, f.client.retries(), f.client.Files.StatFile, request)
	return fileInfo(response.GetFile()), err
}

// Exists says whether a path leads to anything.
func (f *Files) Exists(ctx context.Context, path string) (bool, error) {
	_, err := f.Stat(ctx, path)
	return err == nil, ignoring(err, ErrFileNotFound, ErrNotDirectory)
}

// ListOptions are the options of [Files.List].
type ListOptions struct {
	// Depth is how many levels to list; 1 by default.
	Depth int
	// MaxResults ends the list early. Zero is no limit.
	MaxResults int
}

// List returns a directory's entries by name. Each directory comes just before its own entries.
func (f *Files) List(ctx context.Context, path string, options *ListOptions) ([]FileInfo, error) {
	o := orDefaults(options)
	request := &pb.ListDirectoryRequest{
		SandboxId: f.sandboxID,
		User:      f.user,
		Path:      remotePath(path),
		Depth:     clamped(o.Depth),
		PageSize:  clamped(min(cmp.Or(o.MaxResults, directoryPageSize), directoryPageSize)),
	}
	var entries []FileInfo
	rpc := f.client.Files.ListDirectory
	for entry, err := range paged(ctx, f.client, rpc, request, &request.PageToken, (*pb.ListDirectoryResponse).GetEntries) {
		if err != nil {
			return nil, err
		}
		if entries = append(entries, fileInfo(entry)); len(entries) == o.MaxResults {
			break
		}
	}
	return entries, nil
}

// MkdirAll creates a directory and its parents. One that exists is no error. A mode of zero is 0o755.
func (f *Files) MkdirAll(ctx context.Context, path string, mode fs.FileMode) error {
	request := &pb.MakeDirectoryRequest{SandboxId: f.sandboxID, User: f.user, Path: remotePath(path), Mode: unixMode(mode)}
	_, err := call(ctx, f.client.retries(), f.client.Files.MakeDirectory, request)
	return err
}

// MoveOptions are the options of [Files.Move].
type MoveOptions struct {
	// Overwrite replaces what is at the destination. Otherwise that is [ErrFileExists].
	Overwrite bool
}

// Move gives a file or a directory a whole new path, and creates that path's parents.
func (f *Files) Move(ctx context.Context, source, destination string, options *MoveOptions) error {
	request := &pb.MoveFileRequest{
		SandboxId:   f.sandboxID,
		User:        f.user,
		Source:      remotePath(source),
		Destination: remotePath(destination),
		Overwrite:   orDefaults(options).Overwrite,
	}
	_, err := call(ctx, f.client.onlyIfRefused(), f.client.Files.MoveFile, request)
	return err
}

// Remove removes a file, a symlink or an empty directory.
func (f *Files) Remove(ctx context.Context, path string) error { return f.remove(ctx, path, false) }

// RemoveAll removes a path with all that it holds. As with [os.RemoveAll], a missing path is no error.
func (f *Files) RemoveAll(ctx context.Context, path string) error {
	return ignoring(f.remove(ctx, path, true), ErrFileNotFound)
}

func (f *Files) remove(ctx context.Context, path string, recursive bool) error {
	request := &pb.RemoveFileRequest{SandboxId: f.sandboxID, User: f.user, Path: remotePath(path), Recursive: recursive}
	_, err := call(ctx, f.client.onlyIfRefused(), f.client.Files.RemoveFile, request)
	return err
}

// Edit is one replacement of text.
type Edit struct {
	Old, New string
	// ReplaceAll replaces every occurrence of Old. Otherwise more than one is [ErrEditAmbiguous].
	ReplaceAll bool
}

// Edit makes all the edits in order, or none, and returns the number of replacements.
func (f *Files) Edit(ctx context.Context, path string, edits ...Edit) (int, error) {
	request := &pb.EditFileRequest{
		SandboxId: f.sandboxID,
		User:      f.user,
		Path:      remotePath(path),
		EditId:    newID(),
		Edits: mapped(edits, func(edit Edit) *pb.Edit {
			return &pb.Edit{OldText: edit.Old, NewText: edit.New, ReplaceAll: edit.ReplaceAll}
		}),
	}
	response, err := call(ctx, f.client.retries(), f.client.Files.EditFile, request)
	return int(response.GetReplacements()), err
}

// Query says what [Files.Search] looks for.
type Query struct {
	// Pattern is a regular expression in Python's syntax, to find in each line. Without it, names are found.
	Pattern string
	// Literal takes Pattern as plain text.
	Literal bool
	// Glob chooses the files, as in "*.go" or "src/**/*.{c,h}".
	Glob string
	// Exclude has globs for files and whole directories to leave out.
	Exclude []string
	// IgnoreCase holds for both Pattern and Glob.
	IgnoreCase bool
	// MaxResults is 1,000 by default, and at most 10,000.
	MaxResults int
}

// Search finds lines or names in a directory or one file. It skips binary files and follows no links.
func (f *Files) Search(ctx context.Context, path string, query Query) (*SearchResult, error) {
	return call(ctx, f.client.retries(), f.client.Files.SearchFiles, &pb.SearchFilesRequest{
		SandboxId:  f.sandboxID,
		User:       f.user,
		Path:       remotePath(path),
		Pattern:    query.Pattern,
		Literal:    query.Literal,
		Glob:       query.Glob,
		Exclude:    query.Exclude,
		IgnoreCase: query.IgnoreCase,
		MaxResults: clamped(query.MaxResults),
	})
}
