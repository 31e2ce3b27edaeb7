package sandkeeper

import (
	"context"
	"errors"
	"io"
	"os"

	"google.golang.org/grpc/codes"

	"sandkeeper/internal/archive"
)

// UploadOptions are the options of [Files.Upload].
type UploadOptions struct {
	// Exclude has patterns as in .gitignore, such as "node_modules", "*.pyc" or "/build/".
	// An element may also be the whole text of such a file.
	Exclude []string
	// OnProgress is called with the number of bytes sent so far. It begins again with a retry.
	OnProgress func(bytes int64)
}

// Upload copies a local file to path, or a local directory's contents into the directory path.
// Symlinks in a directory stay links, and sockets and devices are left out.
func (f *Files) Upload(ctx context.Context, source, path string, options *UploadOptions) error {
	o := orDefaults(options)
	exclusions, err := archive.GitExclusions(o.Exclude)
	if err != nil {
		return invalid("%v", err)
	}
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	if info.IsDir() {
		_, err := f.uploadArchiveRPC(path).sendDirectory(ctx, f.client, source, exclusions, o.OnProgress)
		return err
	}
	file, err := os.Open(source)
	if err != nil {
		return err
	}
	defer file.Close()
	if !info.Mode().IsRegular() {
		return f.writeFrom(ctx, path, struct{ io.Reader }{file}, 0, o.OnProgress)
	}
	return f.writeFrom(ctx, path, file, info.Mode().Perm(), o.OnProgress)
}

// DownloadOptions are the options of [Files.Download].
type DownloadOptions struct {
	// OnProgress is called with the number of bytes received so far. It begins again with a retry.
	OnProgress func(bytes int64)
}

// Download copies a file to the local target, or a directory's contents into the directory target.
//
// Nothing is written outside target, whatever the sandbox sends, and a broken transfer changes no file.
// Symlinks are recreated and may point anywhere, but none is followed. Owners, set-id bits and devices are
// dropped. A directory is received in full before it is unpacked, so it needs twice its size on disk.
// If target itself is or passes through a symlink, that is followed, even one from an earlier download.
func (f *Files) Download(ctx context.Context, path, target string, options *DownloadOptions) error {
	info, err := f.Stat(ctx, path)
	if err != nil {
		return err
	}
	receive := func(sink io.Writer) error {
		open := f.Open
		if info.IsDir() {
			open = f.DownloadArchive
		}
		source, err := open(ctx, path)
		if err != nil {
			return err
		}
		defer source.Close()
		_, err = io.CopyBuffer(counting(sink, orDefaults(options).OnProgress), source, make([]byte, chunkBytes))
		return err
	}
	retries := f.client.retries()
	if existing, err := os.Stat(target); err == nil && !existing.IsDir() && !existing.Mode().IsRegular() {
		// A second attempt would repeat the bytes that a pipe's reader already has.
		retries = f.client.onlyIfRefused()
	}
	err = retries.do(ctx, func() error {
		if info.IsDir() {
			return archive.ReceiveDirectory(ctx, target, receive)
		}
		return archive.ReceiveFile(target, info.Mode.Perm(), receive)
	})
	if errors.Is(err, archive.ErrInvalid) {
		return &Error{Code: codes.InvalidArgument, Reason: ErrInvalidArchive, Message: err.Error()}
	}
	if _, isExplained := errors.AsType[*Error](err); !isExplained && ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		return contextError(ctx)
	}
	return err
}

// counting reports the total that has been written to sink after each write, unless onProgress is nil.
func counting(sink io.Writer, onProgress func(int64)) io.Writer {
	if onProgress == nil {
		return sink
	}
	return &countingWriter{sink: sink, onProgress: onProgress}
}

type countingWriter struct {
	sink       io.Writer
	onProgress func(int64)
	total      int64
}

func (w *countingWriter) Write(data []byte) (int, error) {
	written, err := w.sink.Write(data)
	w.total += int64(written)
	w.onProgress(w.total)
	return written, err
}
