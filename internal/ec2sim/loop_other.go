//go:build !linux

package ec2sim

import (
	"errors"
	"os"
)

var errNoDisks = errors.New("real disks need Linux")

type loopDevice struct{}

func newLoopDevice(*os.File, bool) (*loopDevice, error) { return nil, errNoDisks }
func (*loopDevice) flush() error                        { return errNoDisks }
func (*loopDevice) resize() error                       { return errNoDisks }
func (*loopDevice) close() error                        { return errNoDisks }
func (*loopDevice) inUse() bool                         { return false }
func (*loopDevice) numbers() ([]deviceNumber, error)    { return nil, errNoDisks }
func makeNode(string, deviceNumber) error               { return errNoDisks }
func (*loopDevice) setFenced(bool) error                { return errNoDisks }
func copyFiles(map[string]string) error                 { return errNoDisks }
func extents(*os.File) ([]extent, error)                { return nil, errNoDisks }
