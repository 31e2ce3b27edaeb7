// Archivedriver packs and unpacks against a stand-in for the server, which can send any archive and saves what
// it was sent. The argument is a list of jobs, and the output has each one's error, or null.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log"
	"net"
	"os"
	"sync/atomic"
	"syscall"

	"google.golang.org/grpc"

	"sandkeeper"
	pb "sandkeeper/sandkeeperv1"
)

type job struct{ Op, Archive, Directory, Exclude string }

var current atomic.Pointer[job]

type standIn struct {
	pb.UnimplementedSandboxServiceServer
	pb.UnimplementedFileServiceServer
}

func (standIn) GetSandbox(context.Context, *pb.GetSandboxRequest) (*pb.GetSandboxResponse, error) {
	return &pb.GetSandboxResponse{}, nil
}

func (standIn) StatFile(context.Context, *pb.StatFileRequest) (*pb.StatFileResponse, error) {
	return &pb.StatFileResponse{File: &pb.FileInfo{Type: pb.FileType_FILE_TYPE_DIRECTORY}}, nil
}

func (standIn) DownloadArchive(_ *pb.DownloadArchiveRequest, stream pb.FileService_DownloadArchiveServer) error {
	data := must(os.ReadFile(current.Load().Archive))
	return stream.Send(&pb.DownloadArchiveResponse{Message: &pb.DownloadArchiveResponse_Data{Data: data}})
}

func (standIn) UploadArchive(stream pb.FileService_UploadArchiveServer) error {
	return save(stream, (*pb.UploadArchiveRequest).GetData)
}

func (standIn) UploadBuildContext(stream pb.SandboxService_UploadBuildContextServer) error {
	return save(stream, (*pb.UploadBuildContextRequest).GetData)
}

func (standIn) BuildSnapshot(_ *pb.BuildSnapshotRequest, stream pb.SandboxService_BuildSnapshotServer) error {
	return stream.Send(&pb.BuildSnapshotResponse{Message: &pb.BuildSnapshotResponse_Snapshot{Snapshot: &pb.Snapshot{}}})
}

func save[Request, Response any](stream grpc.ClientStreamingServer[Request, Response], dataOf func(*Request) []byte) error {
	var archive []byte
	for request, err := stream.Recv(); err != io.EOF; request, err = stream.Recv() {
		archive = append(archive, dataOf(must(request, err))...)
	}
	return errors.Join(os.WriteFile(current.Load().Archive, archive, 0o600), stream.SendAndClose(new(Response)))
}

func main() {
	var jobs []job
	must(0, json.Unmarshal([]byte(os.Args[1]), &jobs))
	listener, server := must(net.Listen("tcp", "127.0.0.1:0")), grpc.NewServer()
	pb.RegisterSandboxServiceServer(server, standIn{})
	pb.RegisterFileServiceServer(server, standIn{})
	go server.Serve(listener)

	ctx, client := context.Background(), must(sandkeeper.NewClient(sandkeeper.Options{Address: listener.Addr().String()}))
	files := must(client.GetSandbox(ctx, "any")).Files
	var outcomes []any
	for _, j := range jobs {
		current.Store(&j)
		var err error
		switch j.Op {
		case "download":
			err = files.Download(ctx, ".", j.Directory, nil)
		case "upload":
			err = files.Upload(ctx, j.Directory, ".", &sandkeeper.UploadOptions{Exclude: []string{j.Exclude}})
		case "build":
			_, err = client.Build(ctx, j.Directory, nil)
		}
		outcomes = append(outcomes, nameOf(err))
	}
	must(0, json.NewEncoder(os.Stdout).Encode(outcomes))
}

func nameOf(err error) any {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, sandkeeper.ErrInvalidArchive):
		return "INVALID_ARCHIVE"
	case errors.Is(err, syscall.ENOTEMPTY):
		return "ENOTEMPTY"
	}
	return err.Error()
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
