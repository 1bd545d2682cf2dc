package keys

import (
	"cmp"
	"errors"
	"regexp"
	"strings"
)

// TrialDriverName is the name that the shipped manifests give a trial.
const TrialDriverName = "cleat-trial." + DriverName

// Driver is the CSI driver name of one install, and all that follows from it. The zero value is DriverName.
// An install under any other name is a trial, which runs beside the driver that has that one.
// Tags, annotations and topology keys do not follow the name.
type Driver struct{ trial string }

// driverName is what both CSI and Kubernetes accept. The first label is short, since objects are named after it.
var driverName = regexp.MustCompile(`^[a-z]([-a-z0-9]{0,28}[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)+$`)

// maxDriverName keeps the Lease external-snapshotter-leader-NAME and the finalizer external-attacher/NAME valid.
const maxDriverName = 63

// ParseDriver reads a driver name, in any letter case and with stray spaces.
func ParseDriver(name string) (Driver, error) {
	switch name = CleanID[string](name); {
	case name == DriverName:
		return Driver{}, nil
	case len(name) > maxDriverName || !driverName.MatchString(name):
		return Driver{}, errors.New("a driver name is a domain name of at most 63 characters, with at most 30 before the first dot, such as " + TrialDriverName)
	case strings.HasPrefix(name, "ebs-csi.") || Driver{name}.sanitized() == Driver{}.sanitized():
		return Driver{}, errors.New("under that name, Leases or pods would be taken for those of " + DriverName + ": use " + TrialDriverName)
	}
	return Driver{name}, nil
}

func (d Driver) String() string { return cmp.Or(d.trial, DriverName) }

// Set implements pflag.Value.
func (d *Driver) Set(name string) (err error) {
	*d, err = ParseDriver(name)
	return err
}

// Type implements pflag.Value.
func (*Driver) Type() string { return "name" }

// IsTrial reports whether another driver may be serving DriverName in the same cluster.
func (d Driver) IsTrial() bool { return d.trial != "" }

// sanitized is the name as the sidecars put it into finalizers and Leases.
func (d Driver) sanitized() string { return strings.ReplaceAll(d.String(), ".", "-") }

// AttacherFinalizer is external-attacher's finalizer, on VolumeAttachments and PersistentVolumes.
func (d Driver) AttacherFinalizer() string { return "external-attacher/" + d.sanitized() }

// AttacherLease is external-attacher's Lease, so that it and the built-in attacher never act at once.
func (d Driver) AttacherLease() string { return "external-attacher-leader-" + d.sanitized() }

// ControllerLease is for the controller's other loops, which also run when external-attacher holds the first.
func (d Driver) ControllerLease() string {
	if d.IsTrial() {
		return "cleat-controller-" + d.sanitized()
	}
	return "cleat-controller"
}

// Leases lists every Lease of the install: the sidecars' and Cleat's own.
func (d Driver) Leases() []string {
	name := d.sanitized()
	return []string{name, "external-resizer-" + name, "external-snapshotter-leader-" + name, d.AttacherLease(), d.ControllerLease()}
}

// StartupTaint keeps pods off a node until its plugin has registered.
func (d Driver) StartupTaint() string { return d.String() + "/agent-not-ready" }

// Prefix starts the names of the install's objects: ebs-csi, or the first label of a trial's name.
func (d Driver) Prefix() string {
	label, _, _ := strings.Cut(d.trial, ".")
	return cmp.Or(label, "ebs-csi")
}

// AppController is the label "app" of the controller's pods, and the name of their Deployment.
func (d Driver) AppController() string { return d.Prefix() + "-controller" }

// AppNodePlugin is the label "app" of the node plugin's pods, and the name of their DaemonSet.
func (d Driver) AppNodePlugin() string { return d.Prefix() + "-node" }

// TrialClusterID returns the --k8s-tag-cluster-id of a trial in the cluster with that id, which may be empty.
// A policy tells a trial's volumes from all others by it. An id that is already a trial's stays as it is.
func TrialClusterID(id string) string {
	const suffix = "cleat-trial"
	switch id = strings.TrimSpace(id); {
	case id == "":
		return suffix
	case strings.HasSuffix(id, suffix):
		return id
	}
	return id + "-" + suffix
}
