package kube

import "time"

// The reasons of the Events that say why a node with missed heartbeats still has its volumes.
// The controller records them, and the kubectl plugin reads them.
const (
	ReasonFailoverReported = "FailoverReported"
	ReasonFailoverHeld     = "FailoverHeld"
	ReasonFailoverFailed   = "FailoverFailed"
	// ReasonZoneLost says that the node's whole zone is silent, and how to let its Multi-AZ volumes go.
	ReasonZoneLost = "ZoneLost"
)

// RepeatEventAfter is how often the Event about a lasting state is recorded again.
const RepeatEventAfter = 15 * time.Minute
