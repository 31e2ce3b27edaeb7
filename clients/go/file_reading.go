package sandkeeper

import (
	"context"
	"io"
	"strings"

	pb "sandkeeper/sandkeeperv1"
)

// ReadFile returns a file's bytes. After a lost connection it begins again.
func (f *Files) ReadFile(ctx context.Context, path string) ([]byte, error) {
	return f.readAll(ctx, func() (io.ReadCloser, error) { return f.Open(ctx, path) })
}

// ReadRange is as [Files.ReadFile], for the part of the file that [Files.OpenRange] reads.
func (f *Files) ReadRange(ctx context.Context, path string, offset, length int64) ([]byte, error) {
	return f.readAll(ctx, func() (io.ReadCloser, error) { return f.OpenRange(ctx, path, offset, length) })
}

func (f *Files) readAll(ctx context.Context, open func() (io.ReadCloser, error)) (data []byte, err error) {
	err = f.client.retries().do(ctx, func() error {
		file, err := open()
		if err != nil {
			return err
		}
		defer file.Close()
		data, err = io.ReadAll(file)
		return err
	})
	if err != nil {
		return nil, err
	}
	return data, nil
}

// Open streams a file. ctx covers the reading too, and the caller must close the reader.
// A lost connection is an error, since going on could join two versions of the file.
func (f *Files) Open(ctx context.Context, path string) (io.ReadCloser, error) {
	return f.OpenRange(ctx, path, 0, -1)
}

// OpenRange is as [Files.Open], for at most length bytes from offset. A negative length reads to the end.
func (f *Files) OpenRange(ctx context.Context, path string, offset, length int64) (io.ReadCloser, error) {
	if length == 0 { // The API would read to the end.
		return io.NopCloser(strings.NewReader("")), nil
	}
	request := &pb.ReadFileRequest{
		SandboxId: f.sandboxID, User: f.user, Path: remotePath(path), Offset: offset, Length: max(length, 0),
	}
	return openDownload(newStream(ctx, f.client.onlyIfRefused(), f.client.Files.ReadFile, request), (*pb.ReadFileResponse).GetData)
}

// DownloadArchive streams a directory's contents, or one file, as a tar archive. It is otherwise as
// [Files.Open]. The sandbox made the archive, so do not trust it; [Files.Download] unpacks one safely.
func (f *Files) DownloadArchive(ctx context.Context, path string) (io.ReadCloser, error) {
	request := &pb.DownloadArchiveRequest{SandboxId: f.sandboxID, User: f.user, Path: remotePath(path)}
	responses := newStream(ctx, f.client.onlyIfRefused(), f.client.Files.DownloadArchive, request)
	return openDownload(responses, (*pb.DownloadArchiveResponse).GetData)
}

// download reads the data of a stream's messages.
type download[Response any] struct {
	responses *stream[Response]
	dataOf    func(*Response) []byte
	unread    []byte
	// err is kept, since another receive would begin the stream again.
	err error
}

// openDownload waits for the first message, so that a missing file is an error of the open.
func openDownload[Response any](responses *stream[Response], dataOf func(*Response) []byte) (io.ReadCloser, error) {
	d := &download[Response]{responses: responses, dataOf: dataOf}
	if d.receive(); d.err != nil && d.err != io.EOF {
		return nil, d.err
	}
	return d, nil
}

func (d *download[Response]) receive() {
	var response *Response
	if response, d.err = d.responses.receive(); d.err != nil {
		d.responses.close()
	}
	d.unread = d.dataOf(response)
}

func (d *download[Response]) Read(data []byte) (int, error) {
	for len(d.unread) == 0 {
		if d.err != nil {
			return 0, d.err
		}
		d.receive()
	}
	size := copy(data, d.unread)
	d.unread = d.unread[size:]
	return size, nil
}

func (d *download[Response]) Close() error {
	d.responses.close()
	return nil
}
