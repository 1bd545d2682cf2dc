// Package cloud carries out EBS operations over the AWS SDK.
//
// Three facts about EC2 shape everything here. The reply to a mutation is current, but a mutation that
// fails may have been applied. Reads are eventually consistent: one may be stale, or older than the read
// before it, and AWS gives no bound. And every call comes out of a budget that the whole account shares.
package cloud

import (
	"cmp"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleat/cleat/internal/keyed"
	"github.com/cleat/cleat/pkg/cloud/internal/lag"
	"github.com/cleat/cleat/pkg/cloud/internal/operation"
	"github.com/cleat/cleat/pkg/cloud/internal/pace"
	"github.com/cleat/cleat/pkg/cloud/internal/poll"
	"github.com/cleat/cleat/pkg/cloud/internal/ttlcache"
	"github.com/cleat/cleat/pkg/volume"
)

// The defaults of Config.
const (
	DefaultMaxStaleness   = 8 * time.Second
	DefaultReadsPerSecond = 5.0
)

// Config is what a Cloud needs. Only AWS is required.
type Config struct {
	AWS aws.Config
	// Endpoint overrides the EC2 endpoint that AWS resolves to.
	Endpoint string
	// MaxStaleness is the least lag of EC2's reads that Cleat allows for. It allows for more when it measures more.
	// It is also how long after its sender gave up a request may still take effect.
	MaxStaleness time.Duration
	// ReadsPerSecond caps all Describe calls together.
	ReadsPerSecond float64
	Log            *slog.Logger
	Metrics        prometheus.Registerer
	// DeprecatedMetrics also emits the cloudprovider_aws_* names.
	DeprecatedMetrics bool
}

// Cloud is EBS in one region. It has goroutines only while a call is under way.
type Cloud struct {
	ec2     sdk
	log     *slog.Logger
	metrics *metrics
	clock   ec2Clock
	lag     *lag.Estimator

	pacer      *pace.Pacer
	operations operation.Group
	inFlight   inFlight

	volumes        *poll.Poller[volume.ID, volume.Volume]
	volumesByName  *poll.Poller[string, []volume.Volume]
	modifications  *poll.Poller[volume.ID, modification]
	instances      *poll.Poller[volume.InstanceID, instance]
	snapshots      *poll.Poller[volume.SnapshotID, volume.Snapshot]
	snapshotsNamed *poll.Poller[string, []volume.Snapshot]
	background     struct {
		volumes        *poll.Poller[volume.ID, volume.Volume]
		modifications  *poll.Poller[volume.ID, modification]
		instances      *poll.Poller[volume.InstanceID, instance]
		initialization *poll.Poller[volume.ID, initialization]
	}
	// How long each kind of work has been taking.
	creating, restoring, attaching, detaching, modifying, failingOver poll.Forecast

	devices        deviceNames
	pendingChanges pendingChanges
	modifyLocks    keyed.Mutex[volume.ID]
	outOfService   atomic.Pointer[func(volume.InstanceID) bool]

	// What replies and reads have shown lately, which the next read may not show yet.
	existence       existenceLog
	attachments     attachmentLog
	modificationLog modificationLog
	creations       ttlcache.Cache[string, creation]
	snapshotsTaken  ttlcache.Cache[string, volume.Snapshot]
	lastMutation    ttlcache.Cache[string, time.Time]
	justDetached    ttlcache.Cache[volume.ID, struct{}]
	wasStuck        ttlcache.Cache[attachmentKey, struct{}]
	terminated      ttlcache.Cache[volume.InstanceID, struct{}]
	failovers       ttlcache.Cache[volume.ID, lastFailover]
	cuts            ttlcache.Cache[string, ownCut]

	zones         ttlcache.Cache[struct{}, string]
	cards         ttlcache.Cache[string, int32]
	multiAZ       ttlcache.Cache[volume.ID, bool]
	instanceZones ttlcache.Cache[volume.InstanceID, string]
}

// New returns a Cloud. It makes no call.
func New(config Config) *Cloud {
	c := &Cloud{
		log:     cmp.Or(config.Log, slog.New(slog.DiscardHandler)),
		metrics: newMetrics(config.Metrics, config.DeprecatedMetrics),
		lag:     lag.New(cmp.Or(config.MaxStaleness, DefaultMaxStaleness), config.Metrics),
		pacer:   pace.New(cmp.Or(config.ReadsPerSecond, DefaultReadsPerSecond), config.Metrics),
	}
	c.ec2 = newSDK(config, &c.clock)
	c.inFlight.window = c.lag.Floor()
	c.TakeOver()
	c.operations.Log, c.operations.Annotate = c.log, c.mentionLag
	c.existence.lag, c.existence.clock = c.lag, &c.clock
	c.attachments.lag, c.attachments.clock = c.lag, &c.clock
	c.modificationLog.lag, c.modificationLog.clock = c.lag, &c.clock

	c.volumes = newPoller(c, describeVolumes, c.fetchVolumes)
	c.volumesByName = newPoller(c, describeVolumes, c.fetchVolumesByName)
	c.modifications = newPoller(c, describeModifications, c.fetchModifications)
	c.instances = newPoller(c, describeInstances, c.fetchInstances)
	c.snapshots = newPoller(c, describeSnapshots, c.fetchSnapshots)
	c.snapshotsNamed = newPoller(c, describeSnapshots, c.fetchSnapshotsByName)
	c.volumes.Check, c.volumesByName.Check, c.modifications.Check = c.checkVolume, c.checkNamedVolumes, c.modificationLog.check
	c.snapshots.Check, c.snapshotsNamed.Check, c.instances.Check = c.checkSnapshot, c.checkNamedSnapshots, c.checkInstance

	c.background.volumes = newBackgroundPoller(c, describeVolumes, c.fetchVolumes)
	c.background.modifications = newBackgroundPoller(c, describeModifications, c.fetchModifications)
	c.background.instances = newBackgroundPoller(c, describeInstances, c.fetchInstances)
	c.background.initialization = newBackgroundPoller(c, describeStatus, c.fetchInitialization)
	return c
}
