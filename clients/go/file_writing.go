package sandkeeper

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"io/fs"

	pb "sandkeeper/sandkeeperv1"
)

// WriteFile creates or replaces a file atomically, and creates its parent directories.
// A mode of zero keeps that of an existing file, and is 0o644 for a new one.
func (f *Files) WriteFile(ctx context.Context, path string, data []byte, mode fs.FileMode) error {
	return f.WriteFrom(ctx, path, bytes.NewReader(data), mode)
}

// WriteFrom is as [Files.WriteFile], for a source of any size. If reading it fails, nothing changes.
// The call is repeated only if the source can seek.
func (f *Files) WriteFrom(ctx context.Context, path string, source io.Reader, mode fs.FileMode) error {
	return f.writeFrom(ctx, path, source, mode, nil)
}

func (f *Files) writeFrom(ctx context.Context, path string, source io.Reader, mode fs.FileMode, onProgress func(int64)) error {
	_, err := f.writeFileRPC(path, mode).sendFrom(ctx, f.client, source, onProgress)
	return err
}

// FileWriter writes a file that appears, whole, when Commit succeeds. It is for one goroutine at a time.
type FileWriter struct {
	upload *upload[pb.WriteFileRequest, pb.WriteFileResponse]
	buffer *bufio.Writer
}

// Create is as [Files.WriteFile], for data that is written bit by bit. ctx covers the writing too, and nothing
// is repeated. Defer the writer's Close, and call its Commit once all is written.
func (f *Files) Create(ctx context.Context, path string, mode fs.FileMode) (*FileWriter, error) {
	upload, err := f.writeFileRPC(path, mode).begin(ctx, f.client.conn)
	if err != nil {
		return nil, err
	}
	return &FileWriter{upload: upload, buffer: bufio.NewWriterSize(upload, chunkBytes)}, nil
}

// Write is buffered, so an error such as a forbidden path may come only from a later Write, or from Commit.
func (w *FileWriter) Write(data []byte) (int, error) {
	if w.upload.ctx.Err() != nil {
		return 0, contextError(w.upload.ctx)
	}
	return w.buffer.Write(data)
}

// Commit puts the file in place, and closes the writer.
func (w *FileWriter) Commit() error {
	defer w.upload.abort()
	if err := w.buffer.Flush(); err != nil {
		return err
	}
	_, err := w.upload.commit()
	return err
}

// Close discards what has been written, unless it has been committed.
func (w *FileWriter) Close() error {
	w.upload.abort()
	return nil
}

// UploadArchive unpacks a tar archive, which may be compressed, into a directory, and returns the number of
// its entries. The call is repeated only if the archive can seek.
func (f *Files) UploadArchive(ctx context.Context, archive io.Reader, path string) (entries int, err error) {
	response, err := f.uploadArchiveRPC(path).sendFrom(ctx, f.client, archive, nil)
	return int(response.GetEntryCount()), err
}

func (f *Files) writeFileRPC(path string, mode fs.FileMode) uploadRPC[pb.WriteFileRequest, pb.WriteFileResponse] {
	header := &pb.WriteFileHeader{SandboxId: f.sandboxID, User: f.user, Path: remotePath(path), Mode: unixMode(mode)}
	return uploadRPC[pb.WriteFileRequest, pb.WriteFileResponse]{
		open:   f.client.Files.WriteFile,
		header: &pb.WriteFileRequest{Message: &pb.WriteFileRequest_Header{Header: header}},
		data: func(data []byte) *pb.WriteFileRequest {
			return &pb.WriteFileRequest{Message: &pb.WriteFileRequest_Data{Data: data}}
		},
		commit: &pb.WriteFileRequest{Message: &pb.WriteFileRequest_Commit{Commit: &pb.Commit{}}},
	}
}

func (f *Files) uploadArchiveRPC(path string) uploadRPC[pb.UploadArchiveRequest, pb.UploadArchiveResponse] {
	header := &pb.UploadArchiveHeader{SandboxId: f.sandboxID, User: f.user, Path: remotePath(path)}
	return uploadRPC[pb.UploadArchiveRequest, pb.UploadArchiveResponse]{
		open:   f.client.Files.UploadArchive,
		header: &pb.UploadArchiveRequest{Message: &pb.UploadArchiveRequest_Header{Header: header}},
		data: func(data []byte) *pb.UploadArchiveRequest {
			return &pb.UploadArchiveRequest{Message: &pb.UploadArchiveRequest_Data{Data: data}}
		},
		commit: &pb.UploadArchiveRequest{Message: &pb.UploadArchiveRequest_Commit{Commit: &pb.Commit{}}},
	}
}
