package volume

import (
	"slices"
	"strconv"
	"strings"
)

// Filesystem is a filesystem that Cleat can make.
type Filesystem string

// The filesystems.
const (
	Ext3  Filesystem = "ext3"
	Ext4  Filesystem = "ext4"
	XFS   Filesystem = "xfs"
	Btrfs Filesystem = "btrfs"
)

// ParseFilesystem reads an fsType. An empty one means ext4.
func ParseFilesystem(name string) (Filesystem, error) {
	switch fs := Filesystem(clean(name)); fs {
	case "":
		return Ext4, nil
	case Ext3, Ext4, XFS, Btrfs:
		return fs, nil
	}
	return "", Invalid.Errorf("fsType %q is not supported: use ext4, ext3, xfs or btrfs", name)
}

// Format holds the options for mkfs. Sizes are as mkfs takes them, such as 4096 or 4k.
type Format struct {
	BlockSize      string
	InodeSize      string
	BytesPerInode  string
	NumberOfInodes string
	ClusterSize    string
	BigAlloc       bool
	Encryption     bool
}

// Attributes are what a PersistentVolume's volumeAttributes say to the plugins.
type Attributes struct {
	Format
	// Partition is the partition to use, or 0 for the whole disk.
	Partition int
	// WaitForInitialization delays the attach until a restored volume has all its blocks.
	WaitForInitialization bool
}

const (
	keyNumberOfInodes        = "numberOfInodes"
	keyPartition             = "partition"
	keyWaitForInitialization = "blockAttachUntilInitialized"
)

// formatOption ties one key to its field and to the filesystems that understand it.
type formatOption struct {
	key         string
	size        *string
	flag        *bool
	filesystems []Filesystem
}

func (f *Format) options() []formatOption {
	return []formatOption{
		{key: "blockSize", size: &f.BlockSize, filesystems: []Filesystem{Ext3, Ext4, XFS}},
		{key: "inodeSize", size: &f.InodeSize, filesystems: []Filesystem{Ext3, Ext4, XFS}},
		{key: "bytesPerInode", size: &f.BytesPerInode, filesystems: []Filesystem{Ext3, Ext4}},
		{key: keyNumberOfInodes, size: &f.NumberOfInodes, filesystems: []Filesystem{Ext3, Ext4}},
		{key: "ext4BigAlloc", flag: &f.BigAlloc, filesystems: []Filesystem{Ext4}},
		{key: "ext4ClusterSize", size: &f.ClusterSize, filesystems: []Filesystem{Ext4}},
		{key: "ext4EncryptionSupport", flag: &f.Encryption, filesystems: []Filesystem{Ext4}},
	}
}

func (o formatOption) value() string {
	switch {
	case o.size != nil:
		return *o.size
	case *o.flag:
		return "true"
	}
	return ""
}

// Check refuses options that the filesystem does not understand. An empty filesystem means a block volume.
func (f Format) Check(fs Filesystem) error {
	for _, o := range f.options() {
		switch {
		case o.value() == "":
		case fs == "":
			return Invalid.Errorf("%s cannot be used with a block volume, which is not formatted: remove it", o.key)
		case !slices.Contains(o.filesystems, fs):
			return Invalid.Errorf("%s cannot be used with %s: remove it, or use one of %v", o.key, fs, o.filesystems)
		}
	}
	if f.ClusterSize != "" && !f.BigAlloc {
		return Invalid.Errorf(`ext4ClusterSize needs ext4BigAlloc: "true"`)
	}
	return nil
}

func (a *Attributes) fields() []field {
	fields := []field{{keyWaitForInitialization, boolean(&a.WaitForInitialization)}}
	for _, o := range a.options() {
		if o.size != nil {
			fields = append(fields, field{o.key, mkfsNumber(o.size, o.key != keyNumberOfInodes)})
		} else {
			fields = append(fields, field{o.key, boolean(o.flag)})
		}
	}
	return fields
}

// ParseAttributes reads a volume context. Keys that it does not know belong to others, and are left alone.
func ParseAttributes(context map[string]string) (Attributes, error) {
	var a Attributes
	fields := append(a.fields(), field{keyPartition, func(value string) (err error) {
		if value == "" {
			return nil
		}
		if a.Partition, err = strconv.Atoi(value); err != nil || a.Partition < 0 {
			return Invalid.Errorf("use a partition's number, or 0 for the whole disk")
		}
		return nil
	}})
	_, err := parseFields(context, fields, func(string, string) error { return nil })
	return a, err
}

// Context is the volume context that ParseAttributes reads, in the lower case that aws-ebs-csi-driver needs.
func (a Attributes) Context() map[string]string {
	context := map[string]string{}
	for _, o := range a.options() {
		if value := o.value(); value != "" {
			context[strings.ToLower(o.key)] = value
		}
	}
	if a.WaitForInitialization {
		context[strings.ToLower(keyWaitForInitialization)] = "true"
	}
	return context
}
