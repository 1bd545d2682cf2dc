package volume

// Status is what EC2's periodic checks say of a volume. It can be minutes old.
// Each field is empty where EC2 has too little data, or the check does not apply.
type Status struct {
	ID          ID
	IO          IOState
	Performance Performance
	// Initializing is set while a restored volume fetches its blocks. Its Performance is then no sign of trouble.
	Initializing bool
	Replication  Replication
}

// IOState says whether EBS lets a volume do I/O. It stops that when the data may be inconsistent.
type IOState string

// The values of IOState, as EC2 spells the results of the check io-enabled.
const (
	IOEnabled  IOState = "passed"
	IODisabled IOState = "failed"
)

// Performance is the result of the check io-performance.
type Performance string

// The values of Performance, as EC2 spells them.
const (
	PerformanceNormal           Performance = "normal"
	PerformanceDegraded         Performance = "degraded"
	PerformanceSeverelyDegraded Performance = "severely-degraded"
	PerformanceStalled          Performance = "stalled"
)

// Replication is the state of a Multi-AZ volume's standby replica.
type Replication struct {
	State     ReplicationState
	Readiness Readiness
	// CatchUpPercent is how far a replica that is catching up has come.
	CatchUpPercent int
}

// ReplicationState says whether the standby has every write. Writes go on while it does not.
type ReplicationState string

// The values of ReplicationState, as EC2 spells them.
const (
	InSync     ReplicationState = "in-sync"
	CatchingUp ReplicationState = "catching-up"
	OutOfSync  ReplicationState = "out-of-sync"
)

// Readiness says whether a failover would be accepted.
type Readiness string

// The values of Readiness, as EC2 spells them.
const (
	FailoverReady    Readiness = "ready"
	FailoverNotReady Readiness = "not-ready"
)
