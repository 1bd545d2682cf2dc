//go:build linux

package main

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/server"
	"github.com/cleat/cleat/pkg/host"
)

// addHostFlags declares the flags that say how disks are formatted and mounted.
func addHostFlags(fs *pflag.FlagSet, c *host.Config) {
	fs.StringVar(&c.StateDir, "state-dir", "", "directory for records that must outlive a reboot (default: beside the CSI socket)")
	fs.StringVar(&c.OldestKernel, "oldest-kernel", host.DefaultOldestKernel, "oldest Linux that must mount the volumes formatted here; 4.14 or later")
	fs.BoolVar(&c.LegacyXFS, "legacy-xfs", false, "format XFS without bigtime, inobtcount and reflink, for kernels before 5.10")
	fs.IntVar(&c.MaxFormats, "max-concurrent-formats", host.DefaultMaxFormats, "formats and filesystem checks that may run at once")
	fs.BoolVar(&c.FormatCopies, "format-unrecognized-copies", false, "format a restored or cloned volume that reads as noise; destroys it if the noise is ciphertext")
	fs.StringVar(&c.MountPointPrefix, "csi-mount-point-prefix", "", "also count each EBS mount whose path starts with this as the driver's, for metrics")
	fs.DurationVar(&c.DeviceWait, "device-wait", host.DefaultDeviceWait, "how long a call waits for a disk to appear or grow before it asks for a retry")
}

func newHost(o options, p *server.Process) (*host.Host, error) {
	// host.Config would take a zero for its default.
	switch {
	case o.host.MaxFormats < 1:
		return nil, fmt.Errorf("--max-concurrent-formats=%d is not valid: use 1 or more", o.host.MaxFormats)
	case o.host.DeviceWait <= 0:
		return nil, fmt.Errorf("--device-wait=%s is not valid: use a positive time, such as %s", o.host.DeviceWait, host.DefaultDeviceWait)
	}
	o.host.StateDir, o.host.MountPointPrefix = strings.TrimSpace(o.host.StateDir), strings.TrimSpace(o.host.MountPointPrefix)
	if o.host.StateDir == "" {
		socket := server.SocketPath(o.Endpoint)
		if socket == "" {
			return nil, errors.New("--state-dir is required when --endpoint is not a unix socket")
		}
		o.host.StateDir = filepath.Join(filepath.Dir(socket), "state")
	}
	if o.Driver.IsTrial() && slices.Contains(strings.Split(o.host.StateDir, "/"), keys.DriverName) {
		return nil, fmt.Errorf("the state directory %s is in that of %s: give a trial its own --endpoint and --state-dir, in a directory named %s", o.host.StateDir, keys.DriverName, o.Driver)
	}
	o.host.Log, o.host.DriverName = p.Log, o.Driver.String()
	return host.New(o.host)
}
