//go:build !linux

package verify

import "errors"

// LocalDisks returns the disks of this machine, which has its devices in a directory such as /dev.
func LocalDisks(string) (Disks, error) { return nil, errors.New("--on-instance needs Linux") }
