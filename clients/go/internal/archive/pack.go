// Package archive moves local directories to and from tar archives.
package archive

import (
	"archive/tar"
	"bufio"
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"time"
)

// bufferBytes gathers small files and headers into writes that fill a message.
const bufferBytes = 256 << 10

// Pack writes a directory's contents as a tar archive. Symlinks stay links; sockets and devices are left out.
func Pack(ctx context.Context, sink io.Writer, directory string, exclusions Exclusions) error {
	buffer := bufio.NewWriterSize(sink, bufferBytes)
	p := packer{archive: tar.NewWriter(buffer), root: directory, exclusions: exclusions}
	if err := p.addContents(ctx, "", noRule); err != nil {
		return err
	}
	if err := p.archive.Close(); err != nil {
		return err
	}
	return buffer.Flush()
}

type packer struct {
	archive    *tar.Writer
	root       string
	exclusions Exclusions
	// heldBack are the excluded directories above the present one. They are added only if something in them is.
	heldBack []string
}

// local does not use filepath.Join, which would drop a link in the root together with the ".." after it.
func (p *packer) local(name string) string { return p.root + "/" + name }

func (p *packer) addContents(ctx context.Context, directory string, inherited int) error {
	entries, err := os.ReadDir(p.local(directory))
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if err := ctx.Err(); err != nil {
			return err
		}
		name := path.Join(directory, entry.Name())
		rule := p.exclusions.decidingRule(name, entry.IsDir(), inherited)
		switch {
		case entry.Type()&^(fs.ModeDir|fs.ModeSymlink) != 0:
			continue
		case !p.exclusions.excludes(rule):
			for _, name := range append(p.heldBack, name) {
				if err := p.add(name); err != nil {
					return err
				}
			}
			p.heldBack = nil
		case entry.IsDir() && p.exclusions.mayIncludeBelow(name, rule):
			p.heldBack = append(p.heldBack, name)
		default:
			continue
		}
		if entry.IsDir() {
			if err := p.addContents(ctx, name, rule); err != nil {
				return err
			}
			// If any are still held back, this directory is the last of them.
			p.heldBack = p.heldBack[:max(len(p.heldBack)-1, 0)]
		}
	}
	return nil
}

func (p *packer) add(name string) error {
	info, err := os.Lstat(p.local(name))
	if err != nil {
		return err
	}
	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime().Truncate(time.Second)}
	switch info.Mode().Type() {
	case fs.ModeDir:
		header.Typeflag = tar.TypeDir
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = os.Readlink(p.local(name)); err != nil {
			return err
		}
	default:
		header.Typeflag, header.Size = tar.TypeReg, info.Size()
	}
	if err := p.archive.WriteHeader(header); err != nil || header.Size == 0 {
		return err
	}
	file, err := os.Open(p.local(name))
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err = io.CopyN(p.archive, file, header.Size); err == io.EOF {
		return fmt.Errorf("%s shrank while it was being read; try again", file.Name())
	}
	return err
}
