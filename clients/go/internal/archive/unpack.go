package archive

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// ErrInvalid marks an archive that is malformed, or has an entry that would leave its target.
var ErrInvalid = errors.New("the sandbox sent an invalid archive")

const maxPathBytes = 4096

// unpack drops owners, set-id bits, devices and FIFOs, and the umask applies.
//
// An [os.Root] keeps every write inside the target. It would still follow a link that stays inside, so each
// path is also walked one directory at a time, and what is in an entry's place is removed first.
func unpack(ctx context.Context, source io.Reader, target string) error {
	root, err := os.OpenRoot(target)
	if err != nil {
		return err
	}
	defer root.Close()
	archive := tar.NewReader(contextReader{ctx, source})
	for {
		header, err := archive.Next()
		if err == io.EOF {
			return nil
		}
		if err != nil {
			return cmp.Or(ctx.Err(), fmt.Errorf("%w: %v", ErrInvalid, err))
		}
		if err := unpackEntry(root, header, archive); err != nil {
			return fmt.Errorf("unpacking %.200q: %w", header.Name, printable(err))
		}
	}
}

// contextReader fails once ctx has ended, also within a large entry or a long run of extended headers.
type contextReader struct {
	ctx    context.Context
	source io.Reader
}

func (r contextReader) Read(data []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	return r.source.Read(data)
}

// printable takes the names out of an error, since the sandbox chose them.
func printable(err error) error {
	switch err := err.(type) {
	case *fs.PathError:
		return err.Err
	case *os.LinkError:
		return err.Err
	}
	return err
}

func unpackEntry(root *os.Root, header *tar.Header, contents io.Reader) error {
	if isSparse(header) {
		return fmt.Errorf("%w: the entry is sparse", ErrInvalid)
	}
	if !slices.Contains([]byte{tar.TypeDir, tar.TypeReg, tar.TypeSymlink, tar.TypeLink}, header.Typeflag) {
		return nil
	}
	parent, name, err := openParent(root, header.Name)
	if err != nil {
		return err
	}
	defer parent.Close()
	if name == "." {
		return nil
	}
	if existing, err := parent.Lstat(name); err == nil {
		if existing.IsDir() && header.Typeflag == tar.TypeDir {
			return nil
		}
		if err := parent.Remove(name); err != nil {
			return err
		}
	}
	mode := fs.FileMode(header.Mode).Perm()
	switch header.Typeflag {
	case tar.TypeDir:
		return parent.Mkdir(name, mode|0o700)
	case tar.TypeSymlink:
		return parent.Symlink(header.Linkname, name)
	case tar.TypeLink:
		return link(root, header)
	}
	file, err := parent.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	if _, err = io.Copy(file, contents); errors.Is(err, io.ErrUnexpectedEOF) {
		err = fmt.Errorf("%w: it ends within the entry", ErrInvalid)
	}
	return cmp.Or(err, file.Close(), parent.Chtimes(name, header.ModTime, header.ModTime))
}

func link(root *os.Root, header *tar.Header) error {
	parent, name, err := openParent(root, header.Linkname)
	if err != nil {
		return err
	}
	defer parent.Close()
	if origin, err := parent.Lstat(name); err != nil || !origin.Mode().IsRegular() {
		return fmt.Errorf("%w: the entry is a hard link to something other than a file", ErrInvalid)
	}
	return root.Link(header.Linkname, header.Name)
}

// isSparse finds entries that a few bytes of archive could blow up to fill the disk.
func isSparse(header *tar.Header) bool {
	for key := range header.PAXRecords {
		if strings.HasPrefix(key, "GNU.sparse.") {
			return true
		}
	}
	return header.Typeflag == tar.TypeGNUSparse
}

// openParent opens the directory that holds an entry, which it makes if need be, and returns the entry's last name.
func openParent(root *os.Root, entry string) (*os.Root, string, error) {
	if len(entry) > maxPathBytes || !filepath.IsLocal(entry) || slices.Contains(strings.Split(entry, "/"), "..") {
		return nil, "", fmt.Errorf("%w: the entry would leave its target", ErrInvalid)
	}
	names := strings.Split(path.Clean(entry), "/")
	parent, err := root.OpenRoot(".")
	for _, name := range names[:len(names)-1] {
		if err != nil {
			break
		}
		above := parent
		parent, err = openDirectory(above, name)
		above.Close()
	}
	return parent, names[len(names)-1], err
}

func openDirectory(parent *os.Root, name string) (*os.Root, error) {
	info, err := parent.Lstat(name)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		err = parent.Mkdir(name, 0o777)
	case err == nil && !info.IsDir():
		err = fmt.Errorf("%w: the entry would be written through a link or a file", ErrInvalid)
	}
	if err != nil {
		return nil, err
	}
	return parent.OpenRoot(name)
}
