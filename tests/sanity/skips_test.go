package sanity

import (
	"errors"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/ginkgo/v2/types"

	"github.com/cleat/cleat/tests/internal/rig"
)

// allowedSkips gives, for each skip that is acceptable, the capability that must be absent.
var allowedSkips = map[string]string{
	"ControllerPublishVolume.readonly field not supported": "controller PUBLISH_READONLY",
	"GetCapacity not supported":                            "controller GET_CAPACITY",
	"SNAPSHOT_ACCESSIBILITY_CONSTRAINTS not supported":     "plugin SNAPSHOT_ACCESSIBILITY_CONSTRAINTS",
}

// pendingUpstream is the one spec that csi-test itself has switched off.
const pendingUpstream = "pagination should detect volumes added between pages"

// advertised has an entry for every capability in the CSI spec.
func advertised(t *testing.T, controller *rig.Plugin, node *rig.Node) map[string]bool {
	has := map[string]bool{}
	for service, names := range map[string]map[string]int32{
		"plugin":     csi.PluginCapability_Service_Type_value,
		"controller": csi.ControllerServiceCapability_RPC_Type_value,
		"node":       csi.NodeServiceCapability_RPC_Type_value,
	} {
		for name := range names {
			has[service+" "+name] = false
		}
	}
	plugin, pluginErr := controller.GetPluginCapabilities(t.Context(), &csi.GetPluginCapabilitiesRequest{})
	ofController, controllerErr := controller.ControllerGetCapabilities(t.Context(), &csi.ControllerGetCapabilitiesRequest{})
	ofNode, nodeErr := node.NodeGetCapabilities(t.Context(), &csi.NodeGetCapabilitiesRequest{})
	if err := errors.Join(pluginErr, controllerErr, nodeErr); err != nil {
		t.Error(err)
	}
	for _, c := range plugin.GetCapabilities() {
		has["plugin "+c.GetService().GetType().String()] = true
	}
	for _, c := range ofController.GetCapabilities() {
		has["controller "+c.GetRpc().GetType().String()] = true
	}
	for _, c := range ofNode.GetCapabilities() {
		has["node "+c.GetRpc().GetType().String()] = true
	}
	return has
}

func checkSkips(t *testing.T, report ginkgo.Report, has map[string]bool) {
	for _, spec := range report.SpecReports {
		switch {
		case spec.State == types.SpecStatePending && !strings.HasPrefix(spec.LeafNodeText, pendingUpstream):
			t.Errorf("%q is pending", spec.FullText())
		case spec.State == types.SpecStateSkipped:
			if present, known := has[allowedSkips[spec.Failure.Message]]; present || !known {
				t.Errorf("%q was skipped, and not for a capability that Cleat leaves out: %s", spec.FullText(), spec.Failure.Message)
			}
		}
	}
}
