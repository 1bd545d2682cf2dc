package health

import (
	"fmt"

	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/pkg/volume"
)

// The reasons. Those that start with IO are aws-ebs-csi-driver's.
const (
	missing          volume.Reason = "VolumeMissing"
	failed           volume.Reason = "VolumeFailed"
	ioDisabled       volume.Reason = "IODisabled"
	stalled                        = usage.Stalled
	severelyDegraded volume.Reason = "IOPerformanceSeverelyDegraded"
	degraded         volume.Reason = "IOPerformanceDegraded"
	outOfSync        volume.Reason = "ReplicationOutOfSync"
	standbyNotReady                = volume.StandbyNotReady
)

// kind is one thing that can be wrong. Its message takes the volume's id.
type kind struct {
	reason  volume.Reason
	impact  volume.Impact
	message string
}

const slowAdvice = " The cause is in EBS. If it lasts, ask AWS Support, or restore a snapshot to a new claim"

// kinds has the worst first.
var kinds = []kind{
	{missing, volume.DataLost, "%s does not exist in this account and region. If it was deleted, look in the Recycle Bin, or restore a snapshot"},
	{failed, volume.DataLost, "%s is in the state error: its hardware has failed, and its data cannot be read. Restore a snapshot to a new claim"},
	{ioDisabled, volume.Inaccessible, "EBS has disabled I/O on %[1]s, because its data may be inconsistent. Cleat does not enable it. " +
		"Stop its pods, run `aws ec2 enable-volume-io --volume-id %[1]s`, and check the data"},
	{stalled, volume.Inaccessible, "EC2 finds that %s completes no I/O." + slowAdvice},
	{severelyDegraded, volume.Degraded, "EC2 finds %s far slower than it should be." + slowAdvice},
	{degraded, volume.Degraded, "EC2 finds %s slower than it should be." + slowAdvice},
	{outOfSync, volume.Degraded, "the standby of %s lacks some writes. I/O goes on, but only the active zone has all the data. Take a backup, and keep its pod in that zone"},
	{standbyNotReady, volume.Degraded, "EC2 would refuse a failover of %s. I/O goes on, but its pod cannot move to the other zone"},
}

func (k kind) of(id volume.ID) volume.Condition {
	return volume.Condition{Notice: volume.Notice{Reason: k.reason, Message: fmt.Sprintf(k.message, id)}, Impact: k.impact}
}

// check is one question about a volume. It has at most one condition at a time.
type check uint8

const (
	existenceCheck check = iota
	stateCheck
	ioCheck
	performanceCheck
	replicationCheck
	readinessCheck
	checkCount
)

// result is what one read says of one check. The zero value says nothing.
type result struct {
	known bool
	// reason is empty if the check passed.
	reason volume.Reason
}

var passed = result{known: true}

func found(reason volume.Reason) result { return result{true, reason} }

var (
	ioResults          = map[volume.IOState]result{volume.IOEnabled: passed, volume.IODisabled: found(ioDisabled)}
	performanceResults = map[volume.Performance]result{
		volume.PerformanceNormal: passed, volume.PerformanceDegraded: found(degraded),
		volume.PerformanceSeverelyDegraded: found(severelyDegraded), volume.PerformanceStalled: found(stalled),
	}
	// A standby that is catching up may be new, and has not recovered yet.
	replicationResults = map[volume.ReplicationState]result{volume.InSync: passed, volume.OutOfSync: found(outOfSync)}
	readinessResults   = map[volume.Readiness]result{volume.FailoverReady: passed, volume.FailoverNotReady: found(standbyNotReady)}
)

// resultsOf has a result for each check that a status covers.
func resultsOf(s volume.Status) map[check]result {
	results := map[check]result{
		existenceCheck: passed, ioCheck: ioResults[s.IO], performanceCheck: performanceResults[s.Performance],
		replicationCheck: replicationResults[s.Replication.State], readinessCheck: readinessResults[s.Replication.Readiness],
	}
	for c, r := range results {
		if s.Initializing && (r.reason == degraded || r.reason == severelyDegraded || r.reason == standbyNotReady) {
			results[c] = result{}
		}
	}
	return results
}

func stateResult(state volume.State) result {
	if state == volume.Failed {
		return found(failed)
	}
	return passed
}
