package archive

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

const (
	partialPrefix = ".sandkeeper-"
	maxSymlinks   = 40
)

// ReceiveDirectory has receive write a tar archive, which may be hostile, and only then unpacks it into target.
func ReceiveDirectory(ctx context.Context, target string, receive func(io.Writer) error) error {
	if err := os.MkdirAll(target, 0o777); err != nil {
		return err
	}
	staged, err := os.CreateTemp(target, partialPrefix+rand.Text())
	if err != nil {
		return err
	}
	// Where an open file can be removed, nothing is left behind even if this process is killed.
	if os.Remove(staged.Name()) != nil {
		defer os.Remove(staged.Name())
	}
	defer staged.Close()
	if err := receive(staged); err != nil {
		return err
	}
	if _, err := staged.Seek(0, io.SeekStart); err != nil {
		return err
	}
	return unpack(ctx, bufio.NewReaderSize(staged, bufferBytes), target)
}

// ReceiveFile has receive write a file beside target, and only then replaces target. As a plain write would,
// it goes through a symlink, and keeps the mode of a file that exists.
func ReceiveFile(target string, mode fs.FileMode, receive func(io.Writer) error) error {
	existing, err := os.Stat(target)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if existing != nil && !existing.Mode().IsRegular() {
		// /dev/null or a pipe must be written to, not replaced. A directory fails here, by its name.
		return writeFile(target, os.O_WRONLY, 0, receive)
	}
	target = followLinks(target)
	directory, _ := filepath.Split(target)
	if err := os.MkdirAll(directory+".", 0o777); err != nil {
		return err
	}
	partial := directory + partialPrefix + rand.Text()
	defer os.Remove(partial)
	if existing != nil {
		mode = 0o600 // Until it has the mode of the file that it replaces, which may be private.
	}
	if err := writeFile(partial, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode, receive); err != nil {
		return err
	}
	if existing != nil {
		if err := os.Chmod(partial, existing.Mode().Perm()); err != nil {
			return err
		}
	}
	return os.Rename(partial, target)
}

// followLinks differs from filepath.EvalSymlinks in that the file need not exist.
func followLinks(path string) string {
	for range maxSymlinks {
		next, err := os.Readlink(path)
		if err != nil {
			break
		}
		if directory, _ := filepath.Split(path); !filepath.IsAbs(next) {
			next = directory + next
		}
		path = next
	}
	return path
}

func writeFile(path string, flags int, mode fs.FileMode, write func(io.Writer) error) error {
	file, err := os.OpenFile(path, flags, mode)
	if err != nil {
		return err
	}
	return cmp.Or(write(file), file.Close())
}
