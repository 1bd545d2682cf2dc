package cluster

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/keys"
)

// PredecessorManifest is the install that Options.Predecessor applies, from the checkout.
const PredecessorManifest = "tests/internal/cluster/config/predecessor.yaml"

// predecessor leaves in a cluster what aws-ebs-csi-driver and its sidecars leave. It runs none of Cleat's code.
// Its pods only idle: this process does their work for as long as they run. It does not delete, grow or snapshot.
type predecessor struct {
	*testbed
	plugins map[*machine]*grpc.Server
}

func (s *testbed) installPredecessor(ctx context.Context) error {
	if _, err := s.command(ctx, "", "kubectl", "apply", "--server-side", "--field-manager=eks", "--filename="+PredecessorManifest); err != nil {
		return err
	}
	running, cancel := context.WithCancel(context.WithoutCancel(ctx))
	done := make(chan struct{})
	s.stopPredecessor = func() {
		cancel()
		<-done
	}
	go func() {
		defer close(done)
		(&predecessor{s, map[*machine]*grpc.Server{}}).run(running)
	}()
	return s.waitForDriver(ctx, keys.Driver{})
}

func (p *predecessor) run(ctx context.Context) {
	for ; ctx.Err() == nil; time.Sleep(pollInterval) {
		if err := p.sync(ctx); err != nil {
			_ = p.write(map[string]string{"log/predecessor.log": err.Error()}) // the next pass tries again
		}
	}
	for _, server := range p.plugins {
		server.Stop()
	}
}

func (p *predecessor) sync(ctx context.Context) error {
	pods, err := p.Client.CoreV1().Pods(DriverNamespace).List(ctx, metav1.ListOptions{LabelSelector: "app.kubernetes.io/instance=aws-ebs-csi-driver", ResourceVersion: "0"})
	if err != nil {
		return err
	}
	nodesWith := func(container string) (nodes []string) {
		for _, pod := range pods.Items {
			if Ready(&pod) == nil && slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool { return c.Name == container }) {
				nodes = append(nodes, pod.Spec.NodeName)
			}
		}
		return nodes
	}
	for _, m := range p.machines {
		switch server, wanted := p.plugins[m], slices.Contains(nodesWith("node-driver-registrar"), m.Name); {
		case server == nil && wanted:
			if server, err = servePredecessorNode(m); err != nil {
				return err
			}
			p.plugins[m] = server
		case server != nil && !wanted:
			server.Stop()
			delete(p.plugins, m)
		}
	}
	if len(nodesWith("csi-attacher")) == 0 {
		return nil
	}
	return p.syncController(ctx)
}

func (p *predecessor) syncController(ctx context.Context) error {
	claims, err := p.Client.CoreV1().PersistentVolumeClaims("").List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	attachments, err := p.Client.StorageV1().VolumeAttachments().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, claim := range claims.Items {
		if claim.Spec.VolumeName == "" && claim.Annotations["volume.kubernetes.io/storage-provisioner"] == keys.DriverName {
			err = errors.Join(err, p.provision(ctx, &claim))
		}
	}
	for _, va := range attachments.Items {
		if va.Spec.Attacher == keys.DriverName && (!va.Status.Attached || va.DeletionTimestamp != nil) {
			err = errors.Join(err, p.syncAttachment(ctx, &va))
		}
	}
	return err
}

func (p *predecessor) provision(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	name := "pvc-" + string(claim.UID)
	zone := cmp.Or(nodeZones[claim.Annotations["volume.kubernetes.io/selected-node"]], Zone)
	gib := (claim.Spec.Resources.Requests.Storage().Value() + 1<<30 - 1) >> 30
	request := map[string]string{
		"ClientToken": fmt.Sprintf("%x", sha256.Sum256([]byte(name))), "AvailabilityZone": zone, "VolumeType": "gp3", "Size": fmt.Sprint(gib),
		"Encrypted": "false", "MultiAttachEnabled": "false", "TagSpecification.1.ResourceType": "volume",
	}
	for i, tag := range [][2]string{
		{"CSIVolumeName", name}, {"ebs.csi.aws.com/cluster", "true"}, {"kubernetes.io/created-for/pv/name", name},
		{"kubernetes.io/created-for/pvc/name", claim.Name}, {"kubernetes.io/created-for/pvc/namespace", claim.Namespace},
	} {
		prefix := fmt.Sprint("TagSpecification.1.Tag.", i+1)
		request[prefix+".Key"], request[prefix+".Value"] = tag[0], tag[1]
	}
	made := p.EC2.VolumesTagged("CSIVolumeName", name)
	if len(made) == 0 {
		_, err := p.EC2.Do("CreateVolume", request)
		return err
	}
	if made[0].State != ec2sim.Available {
		return nil
	}
	class, err := p.Client.StorageV1().StorageClasses().Get(ctx, *claim.Spec.StorageClassName, metav1.GetOptions{})
	if err != nil {
		return err
	}
	var fsType string
	if *claim.Spec.VolumeMode == corev1.PersistentVolumeFilesystem {
		fsType = cmp.Or(class.Parameters["csi.storage.k8s.io/fstype"], "ext4")
	}
	var pv corev1.PersistentVolume
	if err := yaml.Unmarshal(fmt.Appendf(nil, predecessorPV, claim.UID, claim.Namespace, claim.Name, gib, made[0].ID, fsType, zone, class.Name, *claim.Spec.VolumeMode), &pv); err != nil {
		return err
	}
	_, err = p.Client.CoreV1().PersistentVolumes().Create(ctx, &pv, metav1.CreateOptions{})
	return err
}

const predecessorPV = `
metadata:
  name: pvc-%[1]s
  annotations: {pv.kubernetes.io/provisioned-by: ebs.csi.aws.com}
  finalizers: [external-provisioner.volume.kubernetes.io/finalizer, external-attacher/ebs-csi-aws-com]
spec:
  accessModes: [ReadWriteOnce]
  claimRef: {apiVersion: v1, kind: PersistentVolumeClaim, namespace: %[2]q, name: %[3]q, uid: %[1]q}
  capacity: {storage: %[4]dGi}
  csi:
    driver: ebs.csi.aws.com
    volumeHandle: %[5]s
    fsType: %[6]q
    volumeAttributes: {storage.kubernetes.io/csiProvisionerIdentity: 1700000000000-1234-ebs.csi.aws.com}
  nodeAffinity:
    required: {nodeSelectorTerms: [{matchExpressions: [{key: topology.ebs.csi.aws.com/zone, operator: In, values: [%[7]s]}]}]}
  persistentVolumeReclaimPolicy: Delete
  storageClassName: %[8]q
  volumeMode: %[9]s
`

// syncAttachment takes one step towards what a VolumeAttachment asks for.
func (p *predecessor) syncAttachment(ctx context.Context, va *storagev1.VolumeAttachment) error {
	pv, err := p.Client.CoreV1().PersistentVolumes().Get(ctx, *va.Spec.Source.PersistentVolumeName, metav1.GetOptions{})
	if err != nil {
		return err
	}
	m, err := p.machineNamed(va.Spec.NodeName)
	if err != nil {
		return err
	}
	patch := func(body string, subresource ...string) error {
		_, err := p.Client.StorageV1().VolumeAttachments().Patch(ctx, va.Name, types.MergePatchType, []byte(body), metav1.PatchOptions{}, subresource...)
		return err
	}
	request := map[string]string{"VolumeId": pv.Spec.CSI.VolumeHandle, "InstanceId": m.InstanceID}
	switch a, deleted := p.EC2.Volume(pv.Spec.CSI.VolumeHandle).Attachment(m.InstanceID), va.DeletionTimestamp != nil; {
	case deleted && a.State == ec2sim.Detached:
		err = patch(`{"metadata": {"finalizers": null}}`)
	case deleted && a.State == ec2sim.Attached:
		_, err = p.EC2.Do("DetachVolume", request)
	case len(va.Finalizers) == 0:
		err = patch(fmt.Sprintf(`{"metadata": {"finalizers": ["external-attacher/ebs-csi-aws-com"], "annotations": {"csi.alpha.kubernetes.io/node-id": %q}}}`, m.InstanceID))
	case a.State == ec2sim.Detached:
		request["Device"] = firstFreeDevice(p.EC2.Instance(m.InstanceID))
		_, err = p.EC2.Do("AttachVolume", request)
	case a.State == ec2sim.Attached:
		err = patch(fmt.Sprintf(`{"status": {"attached": true, "attachmentMetadata": {"devicePath": %q}}}`, a.Device), "status")
	}
	return err
}

func firstFreeDevice(instance ec2sim.Instance) string {
	for letter := 'a'; ; letter++ {
		name := "/dev/xvda" + string(letter)
		if !slices.ContainsFunc(instance.Attachments, func(a ec2sim.Attachment) bool { return a.Device == name }) {
			return name
		}
	}
}
