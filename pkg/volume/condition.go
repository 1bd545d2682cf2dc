package volume

// Condition is one thing that is wrong with a volume, as EC2 sees it.
type Condition struct {
	Notice
	Impact Impact
}

// Impact is what a Condition means for a volume's users.
type Impact uint8

// The values of Impact, the mildest first.
const (
	Degraded Impact = iota
	Inaccessible
	DataLost
)
