package attach

import (
	"strings"
	"testing"
	"time"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/testutil/kubetest"
)

// beTrial gives the rig's attacher, volume and node the trial's name.
func (r *rig) beTrial() {
	r.Client.Driver = kubetest.Trial()
	r.pv.Spec.CSI.Driver, r.va.Spec.Attacher, r.node.Spec.Drivers[0].Name = keys.TrialDriverName, keys.TrialDriverName, keys.TrialDriverName
}

func TestATrialUsesItsOwnFinalizer(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		own := strings.NewReplacer("/ebs-csi", "/cleat-trial-ebs-csi").Replace
		r.beTrial()
		r.put(r.pv, r.claim, r.node, r.va)
		r.start()
		r.delete(r.va)
		r.delete(r.pv)
		r.wantCalls(attachA, detachA)
		r.wantWrites(own(addVolumeFinalizer), own(addAttachmentFinalizer), markAttached, removeAttachmentFinalizer, removeVolumeFinalizer)
	})
}

func TestInstallsLeaveEachOtherAlone(t *testing.T) {
	for name, change := range map[string]func(*rig){
		"a trial and the other driver's volume": func(r *rig) { r.Client.Driver = kubetest.Trial() },
		"a trial and an in-tree volume":         func(r *rig) { r.Client.Driver = kubetest.Trial(); inTree(r.pv) },
		"Cleat and a trial's volume":            func(r *rig) { r.beTrial(); r.Client.Driver = keys.Driver{} },
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				change(r)
				r.pv.Finalizers = []string{kubetest.AttacherFinalizer, kubetest.Trial().AttacherFinalizer()}
				r.va.Finalizers = r.pv.Finalizers
				r.ec2.set(vol, instanceB, true)
				r.put(r.pv, r.claim, r.node, r.va)
				r.start()
				kubetest.Pass(noticed)
				r.delete(r.va)
				r.delete(r.pv)
				kubetest.Pass(time.Hour)
				r.wantCalls()
				r.wantWrites()
				kubetest.Want(t, "Events", r.Events())
				if reads := r.ec2.readCount(); reads > 0 {
					t.Errorf("EC2 was read %d times", reads)
				}
			})
		})
	}
}
