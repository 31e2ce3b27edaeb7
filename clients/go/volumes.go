package sandkeeper

import (
	"context"

	pb "sandkeeper/sandkeeperv1"
)

// VolumeOptions are the options of [Client.CreateVolume].
type VolumeOptions struct {
	// ID is generated if it is empty. The same ID with the same options finds the same volume again.
	ID       string
	Provider string
	// SizeBytes is the limit on the size of its files. Zero is the server's default.
	SizeBytes int64
	Labels    map[string]string
}

// CreateVolume makes an empty directory that outlives sandboxes, for a [Mount].
func (c *Client) CreateVolume(ctx context.Context, options *VolumeOptions) (*Volume, error) {
	o := orDefaults(options)
	request := &pb.CreateVolumeRequest{VolumeId: idOrNew(o.ID), Provider: o.Provider, SizeBytes: o.SizeBytes, Labels: o.Labels}
	response, err := call(ctx, c.retries(), c.Volumes.CreateVolume, request)
	return response.GetVolume(), err
}

// VolumeFilter chooses the volumes that have all of Labels.
type VolumeFilter struct {
	Labels map[string]string
}

// ListVolumes returns the volumes that match, oldest first.
func (c *Client) ListVolumes(ctx context.Context, filter *VolumeFilter) ([]*Volume, error) {
	request := &pb.ListVolumesRequest{Labels: orDefaults(filter).Labels, PageSize: pageSize}
	return collect(paged(ctx, c, c.Volumes.ListVolumes, request, &request.PageToken, (*pb.ListVolumesResponse).GetVolumes))
}

// DeleteVolume removes a volume and its files. It is [ErrVolumeInUse] while any sandbox names the volume.
func (c *Client) DeleteVolume(ctx context.Context, id string) error {
	_, err := call(ctx, c.onlyIfRefused(), c.Volumes.DeleteVolume, &pb.DeleteVolumeRequest{VolumeId: id})
	return err
}
