package ec2sim

import "time"

// Settings say how EC2 behaves. Change them at any time with [Sim.Update]. No map is nil at first.
type Settings struct {
	Latency  Latency
	Throttle Throttle
	Quotas   Quotas
	Quirks   Quirks

	// Staleness is EC2's eventual consistency. It is drawn for each read, which then shows resources as they were that long ago.
	// Fixed makes reads lag; any other distribution also makes them go backwards.
	Staleness Distribution
	// StatusLag is the further age of DescribeVolumeStatus's answers.
	StatusLag time.Duration
	// StatusInterval (0; 5 min on AWS) is how often the status checks run. Their results stand in between.
	StatusInterval time.Duration
	// ClockSkew is EC2's clock minus the caller's. It shifts the Date header and every time in a reply or a request.
	// [History], [Call] and the resources that tests read stay on the test's clock.
	ClockSkew time.Duration

	// Policy is enforced for every caller that has none of its own. Nil allows everything.
	// A restore to another key needs kms:ReEncryptFrom and kms:ReEncryptTo, or the new volume vanishes.
	Policy *Policy
	// Callers holds exceptions by access key id. The entry "*" covers all keys that have none.
	Callers map[string]Caller
	// BadKMSKeys cannot be used: a new volume vanishes in place of becoming available, and an attach comes undone.
	// A key is matched as the request spells it, or by its ARN.
	BadKMSKeys map[string]bool
	// EncryptByDefault encrypts every new volume.
	EncryptByDefault bool
	// EncryptedNoise fills a new encrypted disk of 1 GiB with noise, as EBS shows it. That takes a second and the full
	// space, so larger disks read as zeros. Partial noise would look like data.
	EncryptedNoise bool
	// FullZones, by name, answer creates with InsufficientVolumeCapacity.
	FullZones map[string]bool
	// MissingTypes lists, by zone name, the volume types that the zone does not offer.
	MissingTypes map[string][]string
	// MultiAZTypes (all on SSD) can be Multi-AZ. With none, the region does not have the feature.
	MultiAZTypes []string

	// ModificationsPerWindow (4) are allowed to one volume in any ModificationWindow (24 h).
	ModificationsPerWindow int
	ModificationWindow     time.Duration
	// OptimizePerTiB (0; about 6 h on AWS) is added to Latency.Optimize.
	OptimizePerTiB time.Duration
	// SnapshotInterval (15 s) must pass between two snapshots of a volume.
	SnapshotInterval time.Duration
	// TokenLifetime (12 h) is how long a client token cannot be reused after its volume is deleted.
	TokenLifetime time.Duration
	// TerminatedListing (1 h) is how long a terminated instance stays listed.
	TerminatedListing time.Duration
}

// Caller is what IAM knows of one access key.
type Caller struct {
	// Expired keys get RequestExpired from EC2 and ExpiredToken from STS.
	Expired bool
	// Unknown keys get AuthFailure from EC2 and InvalidClientTokenId from STS.
	Unknown bool
	// Policy replaces Settings.Policy.
	Policy *Policy
}

// Quotas are the region's limits. Zero, or a missing entry, means no limit.
type Quotas struct {
	// GiB and IOPS limit the sums over a volume type. A usual account has 50 TiB per type, and 20 TiB and 100,000 IOPS of io2.
	GiB, IOPS map[string]int
	// Snapshots (100,000), Copies (5) that are being initialized, and snapshots with FastRestores (5).
	Snapshots, Copies, FastRestores int
	// InitializationRate (5,000 MiB/s) limits the sum over the volumes that are being initialized.
	InitializationRate int
}

// Quirks choose between behaviours that AWS leaves open. A driver must be right under all of them.
type Quirks struct {
	// TokenSpansZones refuses a client token that is reused in another zone. Otherwise a second volume appears.
	TokenSpansZones bool
	// NewValuesEarly makes DescribeVolumes show a modification's targets while it is still modifying.
	NewValuesEarly bool
	// ConvertToBaseline gives a volume that becomes gp3 3,000 IOPS and 125 MiB/s, even if it had more.
	ConvertToBaseline bool
	// ShortPages cuts pages short, even to nothing, while they still carry a token.
	ShortPages bool
	// PagesBeforeFilters makes MaxResults count the resources that are looked at, and not those that match.
	// DescribeVolumeStatus always does that.
	PagesBeforeFilters bool
	// RepeatsPageToken answers a call that has a page token with that same token, so that the pages never end.
	RepeatsPageToken bool
	// ListsAllModifications makes DescribeVolumesModifications, unless it is called by ids, give every modification of
	// a volume, in no particular order. Otherwise it gives the latest.
	ListsAllModifications bool
	// OldRestoresLackInitialization leaves the initialization's state and progress out of DescribeVolumeStatus.
	OldRestoresLackInitialization bool
	// UnissuedIDsAreMalformed calls every volume or snapshot id malformed that the simulator never had. EC2 does so for
	// many made-up ids, by a rule that is not known.
	UnissuedIDsAreMalformed bool
	// StaleMutations makes a mutation answer NotFound for a volume or snapshot that a read would not show yet.
	StaleMutations bool
	// DetachedLingers is how long DescribeVolumes goes on listing an attachment as detached.
	DetachedLingers time.Duration
	// StrictDetach answers IncorrectState to an unforced detach of a volume that is attaching or detaching.
	StrictDetach bool
	// OverLimitStalls accepts an attach to a full instance and leaves it attaching.
	OverLimitStalls bool
	// ModificationRateCode refuses one modification too many (VolumeModificationRateExceeded).
	ModificationRateCode string
	// NotRunningCode refuses an attach to an instance that is neither running nor stopped (IncorrectState).
	NotRunningCode string
	// LockedSnapshotCode refuses to delete a locked snapshot (SnapshotLocked).
	LockedSnapshotCode string
	// SecondCopyCode refuses to copy a volume whose last copy is still initializing (CopyVolumesLimitExceeded, also if empty).
	SecondCopyCode string

	// StandbyAttachRefused answers InvalidVolume.ZoneMismatch to an attach in the standby zone.
	StandbyAttachRefused bool
	// AttachesInOneZone answers VolumeInUse to an attach while the volume's other zone has an attachment.
	// Otherwise each zone can have one.
	AttachesInOneZone bool
	// StandbyTakesIO lets an attachment in the standby zone read and write. Otherwise its I/O fails.
	StandbyTakesIO bool
	// FailoverDoesNotFence lets an attachment in the zone that was active go on writing until it is detached.
	FailoverDoesNotFence bool
	// FailoverRepliesLate holds the reply to FailoverVolumes for as long as the failover takes.
	FailoverRepliesLate bool
	// FailoverShownEarly makes DescribeVolumes show the zones swapped while the failover is still under way.
	FailoverShownEarly bool
	// AttachFailsOver has EBS fail over by itself when a volume's only attachment is made in its standby zone.
	AttachFailsOver bool
	// FailsOverUnaskedAfter is how long after [Sim.CutOff] EBS fails the zone's volumes over by itself. Zero is never.
	FailsOverUnaskedAfter time.Duration
	// ConvertsToMultiAZ lets ModifyVolume give a standby to a volume that has none.
	ConvertsToMultiAZ bool
	// WrongSourceCode refuses a failover from a zone that is not the active one (InvalidParameterValue, also if empty).
	WrongSourceCode string
	// NotReadyCode refuses a failover to a standby that is not ready (IncorrectState, also if empty).
	NotReadyCode string
	// FailingOverCode refuses a failover while one is under way (IncorrectState, also if empty).
	FailingOverCode string

	// GP3aIOPSPerGiB and IO2aIOPSPerGiB limit the adaptive types. Zero is as for gp3 (500) and io2 (1,000).
	GP3aIOPSPerGiB, IO2aIOPSPerGiB int
	// TrimChangeIsFree keeps a change of TrimOnAttach alone from counting towards ModificationsPerWindow.
	TrimChangeIsFree bool
	// TrimmedReadsNoise fills the holes of a 1 GiB disk with noise when an attachment with TRIM ends. Until then, and
	// otherwise, a trimmed block reads as zeros, which is all that a loop device can do.
	TrimmedReadsNoise bool

	// ExcludesOnlyAttached fails a CreateSnapshots call that excludes a volume which the instance does not have.
	ExcludesOnlyAttached bool
	// AuthorizesExcluded makes CreateSnapshots need the permission for excluded volumes too, also for the root.
	AuthorizesExcluded bool
	// GroupsTakeOnlyAttached makes CreateSnapshots leave out volumes that are attaching or detaching.
	GroupsTakeOnlyAttached bool
	// DeletedPendingLingers keeps a pending snapshot that was deleted listed until it would have completed.
	DeletedPendingLingers bool
}

func defaultSettings() Settings {
	return Settings{
		Throttle: Throttle{Scale: 1, Buckets: map[string]Bucket{}},
		Quotas: Quotas{
			GiB: map[string]int{}, IOPS: map[string]int{},
			Snapshots: 100_000, Copies: 5, FastRestores: 5, InitializationRate: 5000,
		},
		Quirks: Quirks{
			NotRunningCode: "IncorrectState", ModificationRateCode: "VolumeModificationRateExceeded", LockedSnapshotCode: "SnapshotLocked",
		},
		Callers:                map[string]Caller{},
		BadKMSKeys:             map[string]bool{},
		FullZones:              map[string]bool{},
		MissingTypes:           map[string][]string{},
		MultiAZTypes:           []string{"gp2", "gp3", "gp3a", "io1", "io2", "io2a", FutureType},
		ModificationsPerWindow: 4,
		ModificationWindow:     24 * time.Hour,
		SnapshotInterval:       15 * time.Second,
		TokenLifetime:          12 * time.Hour,
		TerminatedListing:      time.Hour,
	}
}

// Update changes the settings. Work that has begun keeps its latency. The function must not call the simulator.
func (s *Sim) Update(change func(*Settings)) {
	s.lock()
	defer s.unlock()
	s.refillAll()
	change(&s.settings)
}

func exceeds(quota, amount int) bool { return quota > 0 && amount > quota }
