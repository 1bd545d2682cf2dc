package cluster

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/keys"
)

// Image is the name under which the nodes have the image that the Dockerfile built.
const Image = "localhost/cleat:e2e"

// Install says how an install differs from deploy/kubernetes. Each gets the test's image and endpoints.
type Install struct {
	// ControllerArgs and NodeArgs are further flags. A repeated flag takes its last value.
	ControllerArgs, NodeArgs []string
	// Values are YAML for the Helm chart, which is then rendered in place of the plain manifests.
	Values string
	// Base is another kustomization, given from the checkout. Manifest is YAML to use in place of any.
	Base, Manifest string
	// Patches are strategic merge patches, each with its object's apiVersion, kind, name and namespace.
	Patches []string
}

// Install applies an install with kubectl, also over an earlier one. Follow it with WaitDriver.
func (c *Cluster) Install(install Install) {
	c.t.Helper()
	c.mustBeFresh()
	c.Must(c.install(c.t.Context(), install))
}

func (s *testbed) install(ctx context.Context, install Install) error {
	if err := s.writeOverlay(ctx, install); err != nil {
		return err
	}
	_, err := s.command(ctx, "", "kubectl", "apply", "--kustomize="+s.path("overlay"))
	return err
}

func (s *testbed) writeOverlay(ctx context.Context, install Install) (err error) {
	manifest := install.Manifest
	if install.Values != "" {
		if manifest, err = s.command(ctx, install.Values, "helm", "template", "kustomize", "deploy/chart", "--values=-",
			"--namespace="+DriverNamespace, "--kube-version=1.34.0", "--set=sidecars.snapshotter.forceEnable=true"); err != nil {
			return err
		}
	}
	resource := "manifest.yaml"
	if manifest == "" {
		if resource, err = filepath.Rel(s.path("overlay"), filepath.Join(checkout, cmp.Or(install.Base, "deploy/kubernetes"))); err != nil {
			return err
		}
	}
	kustomization, err := overlay(resource, install)
	if err != nil {
		return err
	}
	return s.write(map[string]string{"overlay/kustomization.yaml": kustomization, "overlay/manifest.yaml": manifest})
}

func overlay(resource string, install Install) (string, error) {
	type patch struct {
		Patch  string            `json:"patch"`
		Target map[string]string `json:"target,omitempty"`
	}
	var patches []patch
	for kind, args := range map[string][]string{"Deployment": install.ControllerArgs, "DaemonSet": install.NodeArgs} {
		target := map[string]string{"kind": kind}
		patches = append(patches, patch{"apiVersion: apps/v1\nkind: " + kind + "\nmetadata: {name: any}\n" + config("endpoints.yaml"), target})
		for _, arg := range args {
			patches = append(patches, patch{fmt.Sprintf(`[{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": %q}]`, arg), target})
		}
	}
	for _, text := range install.Patches {
		patches = append(patches, patch{Patch: text})
	}
	kustomization, err := json.Marshal(struct {
		Resources []string            `json:"resources"`
		Images    []map[string]string `json:"images"`
		Patches   []patch             `json:"patches"`
	}{[]string{resource}, []map[string]string{{"name": publishedImage, "newName": "localhost/cleat", "newTag": "e2e"}}, patches})
	return string(kustomization), err
}

const publishedImage = "ghcr.io/cleat/cleat"

// Example returns a file of examples/. If it names Cleat's image, it gets the test's.
func (c *Cluster) Example(name string) string {
	c.t.Helper()
	content, err := os.ReadFile(filepath.Join(checkout, "examples", name))
	c.Must(err)
	return regexp.MustCompile(regexp.QuoteMeta(publishedImage)+`:\S+`).ReplaceAllString(string(content), Image)
}

// WaitDriver waits until both workloads are rolled out and ready, and the driver is registered on every node.
func (c *Cluster) WaitDriver() {
	c.t.Helper()
	c.WaitDriverNamed(keys.Driver{})
}

// WaitDriverNamed is WaitDriver for a trial.
func (c *Cluster) WaitDriverNamed(driver keys.Driver) {
	c.t.Helper()
	c.Must(c.waitForDriver(c.t.Context(), driver))
}

func (s *testbed) waitForDriver(ctx context.Context, driver keys.Driver) error {
	return poll(ctx, "the driver "+driver.String()+" is ready", func() error {
		controller, err := s.Client.AppsV1().Deployments(DriverNamespace).Get(ctx, driver.AppController(), metav1.GetOptions{})
		if err != nil {
			return err
		}
		want, got := *controller.Spec.Replicas, controller.Status
		if got.ObservedGeneration < controller.Generation || got.Replicas != want || got.UpdatedReplicas != want || got.ReadyReplicas != want {
			return fmt.Errorf("of %d controllers, %d are up to date and %d ready", got.Replicas, got.UpdatedReplicas, got.ReadyReplicas)
		}
		plugin, err := s.Client.AppsV1().DaemonSets(DriverNamespace).Get(ctx, driver.AppNodePlugin(), metav1.GetOptions{})
		if err != nil {
			return err
		}
		if got, want := plugin.Status, int32(len(s.machines)); got.ObservedGeneration < plugin.Generation || got.UpdatedNumberScheduled != want || got.NumberReady != want {
			return fmt.Errorf("of %d node plugins, %d are up to date and %d ready", want, got.UpdatedNumberScheduled, got.NumberReady)
		}
		for _, m := range s.machines {
			if err := s.registered(ctx, driver, m.Name); err != nil {
				return err
			}
		}
		return nil
	})
}

func (s *testbed) registered(ctx context.Context, driver keys.Driver, node string) error {
	csiNode, err := s.Client.StorageV1().CSINodes().Get(ctx, node, metav1.GetOptions{})
	if err == nil && !slices.ContainsFunc(csiNode.Spec.Drivers, func(d storagev1.CSINodeDriver) bool { return d.Name == driver.String() }) {
		return fmt.Errorf("it is not registered on %s", node)
	}
	return err
}
