package suite

import (
	"bytes"
	"context"
	"io"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	sk "sandkeeper"
)

func names(entries []sk.FileInfo) (list []string) {
	for _, entry := range entries {
		list = append(list, entry.Name)
	}
	return list
}

func TestFilesAreWrittenAndReadAtAnySize(t *testing.T) {
	files := newSandbox(t).Files
	for _, size := range []int{0, 10, 600_000} {
		data := bytes.Repeat([]byte("0123456789"), size)
		ok(t, files.WriteFile(ctx, "new/\xff", data, 0o640))
		equal(t, bytes.Equal(must(files.ReadFile(ctx, "new/\xff")), data), true)
		info := must(files.Stat(ctx, "new/\xff"))
		equal(t, []any{info.Name, info.Size, info.Mode}, []any{"\ufffdFF", int64(len(data)), fs.FileMode(0o640)})
	}
	equal(t, string(must(files.ReadRange(ctx, "new/\xff", 3, 4))), "3456")
	reader := must(files.OpenRange(ctx, "new/\xff", 5_999_995, -1))
	ok(t, iotest.TestReader(reader, []byte("56789")))
	ok(t, must(files.Open(ctx, "new/\xff")).Close())

	is(t, errorOf(files.Open(ctx, "missing")), sk.ErrFileNotFound, sk.ErrNotFound, fs.ErrNotExist)
	is(t, errorOf(files.ReadFile(ctx, "new")), sk.ErrIsDirectory, syscall.EISDIR)
	is(t, files.WriteFile(ctx, "new", make([]byte, 20<<20), 0), sk.ErrIsDirectory)
	is(t, errorOf(files.AsUser("no-such-user").Stat(ctx, "new")), sk.ErrUserNotFound)
}

func TestAnUnfinishedWriteChangesNothing(t *testing.T) {
	files := newSandbox(t).Files
	writer := must(files.Create(ctx, "file", 0))
	must(io.WriteString(writer, "old"))
	ok(t, writer.Commit())

	writer = must(files.Create(ctx, "file", 0))
	must(writer.Write(make([]byte, 1<<20)))
	ok(t, writer.Close())
	is(t, writer.Commit(), context.Canceled)
	is(t, files.WriteFrom(ctx, "file", io.MultiReader(strings.NewReader("new"), iotest.ErrReader(errBroken)), 0), errBroken)
	equal(t, string(must(files.ReadFile(ctx, "file"))), "old")
}

func TestAWriteEndsThoughItsSourceIsStalled(t *testing.T) {
	files := newSandbox(t).Files
	stalled, writer := io.Pipe()
	defer writer.Close()
	is(t, files.WriteFrom(ctx, "/tmp", stalled, 0), sk.ErrIsDirectory)
	short, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	is(t, files.WriteFrom(short, "file", stalled, 0), context.DeadlineExceeded)
	is(t, files.AsUser("\xff").WriteFrom(ctx, "file", stalled, 0), sk.ErrInvalidArgument)
}

func TestPathsAreListedMovedEditedSearchedAndRemoved(t *testing.T) {
	box := newSandbox(t)
	files := box.Files
	ok(t, files.MkdirAll(ctx, "top/a", 0o700))
	run(t, box, "echo one one > top/a/x.txt; touch top/b; ln -s a top/link")
	equal(t, names(must(files.List(ctx, "top", &sk.ListOptions{Depth: 2}))), []string{"a", "x.txt", "b", "link"})
	equal(t, names(must(files.List(ctx, "top", &sk.ListOptions{MaxResults: 1}))), []string{"a"})
	equal(t, must(files.Stat(ctx, "top/link")).Mode, fs.ModeDir|0o700)
	equal(t, must(files.Lstat(ctx, "top/link")).SymlinkTarget, "a")

	is(t, errorOf(files.Edit(ctx, "top/a/x.txt", sk.Edit{Old: "one", New: "two"})), sk.ErrEditAmbiguous)
	equal(t, must(files.Edit(ctx, "top/a/x.txt", sk.Edit{Old: "one", New: "two", ReplaceAll: true})), 2)
	equal(t, must(files.Search(ctx, "top", sk.Query{Pattern: "TW.", IgnoreCase: true, Glob: "*.txt"})).Matches[0].Line, "two two")

	is(t, files.Move(ctx, "top/a/x.txt", "top/b", nil), fs.ErrExist)
	ok(t, files.Move(ctx, "top/a/x.txt", "top/b", &sk.MoveOptions{Overwrite: true}))
	is(t, files.Remove(ctx, "top"), sk.ErrDirectoryNotEmpty)
	ok(t, files.RemoveAll(ctx, "top"))
	ok(t, files.RemoveAll(ctx, "top"))
	equal(t, must(files.Exists(ctx, "top")), false)

	run(t, box, "mkdir many; cd many; seq 10001 | xargs touch")
	equal(t, len(must(files.List(ctx, "many", nil))), 10_001)
}

func TestADirectoryGoesThereAndBack(t *testing.T) {
	box := newSandbox(t)
	long := strings.Repeat("é", 100)
	source := localTree(t, map[string]string{"run": "x", "d/" + long: "long", "d/a.pyc": "", ".git/HEAD": "", "\xff": "odd"})
	ok(t, os.Chmod(source+"/run", 0o755))
	ok(t, os.Symlink("../elsewhere", source+"/link"))
	var sent, received int64
	upload := &sk.UploadOptions{Exclude: []string{".git", "*.pyc"}, OnProgress: func(bytes int64) { sent = bytes }}
	ok(t, box.Files.Upload(ctx, source, "copy", upload))
	equal(t, run(t, box, "ln copy/run copy/twin; find copy -type f | wc -l"), "4\n")

	target := t.TempDir() + "/new"
	for range 2 {
		ok(t, box.Files.Download(ctx, "copy", target, &sk.DownloadOptions{OnProgress: func(bytes int64) { received = bytes }}))
	}
	for name, text := range map[string]string{"twin": "x", "d/" + long: "long", "\xff": "odd"} {
		equal(t, string(must(os.ReadFile(target+"/"+name))), text)
	}
	equal(t, must(os.Readlink(target+"/link")), "../elsewhere")
	equal(t, []bool{must(os.Stat(target+"/run")).Mode()&0o100 != 0, sent > 0, received > 0}, []bool{true, true, true})

	archive := must(box.Files.DownloadArchive(ctx, "copy/d"))
	defer archive.Close()
	must(box.Files.UploadArchive(ctx, archive, "second"))
	equal(t, run(t, box, "cat second/*"), "long")
	is(t, errorOf(box.Files.UploadArchive(ctx, strings.NewReader("no archive"), "third")), sk.ErrInvalidArchive)
	is(t, box.Files.Upload(ctx, source, "x", &sk.UploadOptions{Exclude: []string{"[a"}}), sk.ErrInvalidArgument)
}

func TestOneFileGoesThereAndBack(t *testing.T) {
	files := newSandbox(t).Files
	local := localTree(t, map[string]string{"new": "new", "private": "old"})
	ok(t, os.Chmod(local+"/private", 0o600))
	ok(t, files.Upload(ctx, local+"/new", "file", nil))
	ok(t, files.Download(ctx, "file", local+"/private", nil))
	equal(t, string(must(os.ReadFile(local+"/private"))), "new")
	equal(t, must(os.Stat(local+"/private")).Mode(), 0o600)
	is(t, files.Upload(ctx, local+"/missing", "file", nil), fs.ErrNotExist)
	is(t, files.Download(ctx, "file", local, nil), syscall.EISDIR)
	equal(t, len(must(os.ReadDir(local))), 2)
}

func TestAWatchReportsChangesUntilItIsClosed(t *testing.T) {
	box := newSandbox(t)
	run(t, box, "mkdir -p /tmp/watched/below")
	watcher := must(box.Files.Watch(ctx, "/tmp/watched", &sk.WatchOptions{Recursive: true}))
	run(t, box, "mkdir /tmp/watched/below/new")
	equal(t, must(first(watcher.Changes())), sk.FileChange{Path: "/tmp/watched/below/new", Kind: sk.FileCreated})
	go watcher.Close()
	equal(t, all(watcher.Changes()), nil)
	is(t, errorOf(box.Files.Watch(ctx, "missing", nil)), sk.ErrFileNotFound)
}
