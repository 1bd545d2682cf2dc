// Package kube is what both plugins need of the Kubernetes API: finding it, a small client,
// Events and guarded writes. The node plugin links it, so it stays clear of the generated
// clientset, whose scheme alone costs several MiB of memory on every node.
package kube

import (
	"context"
	"errors"
	"fmt"
	"io/fs"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/gentype"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/server/version"
)

// ErrAbsent says that the process runs without Kubernetes.
var ErrAbsent = errors.New("no Kubernetes API: there is neither --kubeconfig nor a service account")

// Config finds the API in the kubeconfig file, if one is named, else by the pod's service account.
// With neither it returns ErrAbsent. It sends no request.
func Config(kubeconfig, program string) (*rest.Config, error) {
	config, err := load(kubeconfig)
	if err != nil {
		return nil, err
	}
	config.UserAgent = program + "/" + version.String()
	config.QPS, config.Burst = 100, 200
	return config, nil
}

func load(kubeconfig string) (*rest.Config, error) {
	if kubeconfig != "" {
		config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
		if err != nil {
			return nil, fmt.Errorf("reading --kubeconfig=%s: %w", kubeconfig, err)
		}
		return config, nil
	}
	config, err := rest.InClusterConfig()
	switch {
	case errors.Is(err, rest.ErrNotInCluster), errors.Is(err, fs.ErrNotExist):
		return nil, ErrAbsent
	case err != nil:
		return nil, fmt.Errorf("reading the pod's service account: %w", err)
	}
	return config, nil
}

// Object is a Kubernetes object with the usual metadata.
type Object interface {
	runtime.Object
	metav1.Object
}

// Patcher patches objects of one kind.
type Patcher[T Object] interface {
	Patch(ctx context.Context, name string, pt types.PatchType, data []byte, opts metav1.PatchOptions, subresources ...string) (T, error)
}

// Resource is the part of a generated client that Cleat uses.
type Resource[T Object, List runtime.Object] interface {
	Getter[T]
	Patcher[T]
	List(ctx context.Context, opts metav1.ListOptions) (List, error)
	Watch(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error)
	Create(ctx context.Context, object T, opts metav1.CreateOptions) (T, error)
}

// ClaimClient reaches the claims of one namespace.
type ClaimClient = Resource[*corev1.PersistentVolumeClaim, *corev1.PersistentVolumeClaimList]

// EventClient reaches the Events of one namespace.
type EventClient = Resource[*corev1.Event, *corev1.EventList]

// Client reaches the kinds that the node plugin works with.
type Client struct {
	// Driver is the install whose volumes the client looks up.
	Driver keys.Driver

	Nodes       Resource[*corev1.Node, *corev1.NodeList]
	Volumes     Resource[*corev1.PersistentVolume, *corev1.PersistentVolumeList]
	CSINodes    Resource[*storagev1.CSINode, *storagev1.CSINodeList]
	Attachments Resource[*storagev1.VolumeAttachment, *storagev1.VolumeAttachmentList]
	Claims      func(namespace string) ClaimClient
	Events      func(namespace string) EventClient
}

var scheme = func() *runtime.Scheme {
	s := runtime.NewScheme()
	utilruntime.Must(corev1.AddToScheme(s))
	utilruntime.Must(storagev1.AddToScheme(s))
	return s
}()

// NewClient makes a client. It sends no request.
func NewClient(config *rest.Config) (*Client, error) {
	core, err := groupClient(config, "/api", corev1.SchemeGroupVersion)
	if err != nil {
		return nil, err
	}
	storage, err := groupClient(config, "/apis", storagev1.SchemeGroupVersion)
	if err != nil {
		return nil, err
	}
	return &Client{
		Nodes:       resource[corev1.Node, corev1.NodeList](core, "nodes", ""),
		Volumes:     resource[corev1.PersistentVolume, corev1.PersistentVolumeList](core, "persistentvolumes", ""),
		CSINodes:    resource[storagev1.CSINode, storagev1.CSINodeList](storage, "csinodes", ""),
		Attachments: resource[storagev1.VolumeAttachment, storagev1.VolumeAttachmentList](storage, "volumeattachments", ""),
		Claims: func(namespace string) ClaimClient {
			return resource[corev1.PersistentVolumeClaim, corev1.PersistentVolumeClaimList](core, "persistentvolumeclaims", namespace)
		},
		Events: func(namespace string) EventClient {
			return resource[corev1.Event, corev1.EventList](core, "events", namespace)
		},
	}, nil
}

func groupClient(config *rest.Config, path string, group schema.GroupVersion) (rest.Interface, error) {
	config = rest.CopyConfig(config)
	config.APIPath, config.GroupVersion = path, &group
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	client, err := rest.RESTClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("making a Kubernetes client: %w", err)
	}
	return client, nil
}

func resource[T, L any, PT interface {
	*T
	Object
}, PL interface {
	*L
	runtime.Object
}](client rest.Interface, plural, namespace string) Resource[PT, PL] {
	return gentype.NewClientWithList(plural, client, runtime.NewParameterCodec(scheme), namespace,
		func() PT { return new(T) }, func() PL { return new(L) }, gentype.PrefersProtobuf[PT]())
}
