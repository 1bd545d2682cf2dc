package ec2sim

import (
	"cmp"
	"strings"
	"time"
)

// status is the result of a volume's last checks.
type status struct {
	// Volume is the volume as it was then.
	Volume
	// known is false if it was not checked: it is too new, or its zone is cut off.
	known bool
	at    time.Time
}

func (s *Sim) status(id string, asOf time.Time) status {
	at := asOf.Add(-s.settings.StatusLag).Truncate(s.settings.StatusInterval)
	v, known := s.volumes.byID[id].asOf(at)
	since, cut := s.cutOff[v.Zone]
	return status{Volume: v, known: known && (!cut || since.After(at)), at: at}
}

func (st status) initializing() bool { return st.Initializing && st.State != Creating }

func (st status) overall() State {
	switch performance := st.performance(); {
	case !st.known || performance == InsufficientData && !st.Impaired:
		return InsufficientData
	case st.Impaired || performance == Stalled:
		return "impaired"
	case st.initializing() || performance == Degraded || performance == SeverelyDegraded:
		return "warning"
	default:
		return "ok"
	}
}

func (st status) performance() State {
	switch kind := volumeTypes[st.Type]; {
	case st.State != InUse || kind.maxIOPS == 0:
		return "not-applicable"
	case st.initializing() && kind.provisioned:
		return cmp.Or(st.Performance, Degraded)
	default:
		return cmp.Or(st.Performance, "normal")
	}
}

type statusDetail struct {
	name   string
	status State
}

func (s *Sim) details(st status) []statusDetail {
	if !st.known {
		return nil
	}
	details := []statusDetail{{"io-enabled", "passed"}, {"io-performance", st.performance()}, {"initialization-state", Completed}}
	if st.Impaired {
		details[0].status = Failed
	}
	if st.Initializing {
		details[2].status = "initializing"
	}
	if s.settings.Quirks.OldRestoresLackInitialization {
		return details[:2]
	}
	return details
}

const dataInconsistency = "potential-data-inconsistency"

func (st status) events() (types []string) {
	if !st.known {
		return nil
	}
	if st.Impaired {
		types = append(types, dataInconsistency)
	}
	if p := st.performance(); p == Degraded || p == SeverelyDegraded || p == Stalled {
		types = append(types, "io-performance:"+string(p))
	}
	return types
}

// statusFields has no volume-id, because DescribeVolumeStatus documents no such filter.
func (s *Sim) statusFields(asOf time.Time) fields[Volume] {
	detail := func(field func(statusDetail) string) func(Volume) []string {
		return func(v Volume) (values []string) {
			for _, d := range s.details(s.status(v.ID, asOf)) {
				values = append(values, field(d))
			}
			return values
		}
	}
	return fields[Volume]{
		"availability-zone":            volumeFields["availability-zone"],
		"event.event-type":             func(v Volume) []string { return s.status(v.ID, asOf).events() },
		"volume-status.status":         func(v Volume) []string { return one(s.status(v.ID, asOf).overall()) },
		"volume-status.details-name":   detail(func(d statusDetail) string { return d.name }),
		"volume-status.details-status": detail(func(d statusDetail) string { return string(d.status) }),
	}
}

func (s *Sim) describeVolumeStatus(r *request) *Error {
	l := s.volumeListing(1000, s.statusFields(r.asOf))
	l.pagesBeforeFilters = true
	volumes, err := l.list(s, r, r.asOf)
	w := &r.out
	writeSet(w, "volumeStatusSet", volumes, func(v Volume) {
		st := s.status(v.ID, r.asOf)
		w.text("volumeId", v.ID)
		s.writeZone(w, v.Zone)
		w.element("volumeStatus", func() {
			w.text("status", string(st.overall()))
			writeSet(w, "details", s.details(st), func(d statusDetail) {
				w.text("name", d.name)
				w.text("status", string(d.status))
			})
		})
		if v.StandbyZone != "" {
			w.element("multiAvailabilityZoneStatusDetails", func() { st.writeReplication(w) })
		}
		if st.known && st.Initializing && !s.settings.Quirks.OldRestoresLackInitialization {
			w.element("initializationStatusDetails", func() { st.writeInitialization(w) })
		}
		if st.known && st.MultiAttach {
			writeSet(w, "attachmentStatuses", st.Attachments, func(a Attachment) {
				w.text("instanceId", a.InstanceID)
				w.text("ioPerformance", string(st.performance()))
			})
		}
		st.writeEvents(w)
	})
	return err
}

func (st status) writeReplication(w *xmlWriter) {
	readiness, replication := st.readiness(), st.Replication
	if !st.known || st.StandbyZone == "" {
		readiness, replication = InsufficientData, InsufficientData
	}
	w.text("failoverReadiness", string(readiness))
	w.text("replicationDataState", string(replication))
	if replication == CatchingUp {
		w.number("catchupProgress", st.CatchUpPercent)
		w.number("catchupTotalBytes", st.GiB<<20)
	}
}

func (st status) writeInitialization(w *xmlWriter) {
	kind := "default"
	if st.SourceVolumeID != "" {
		kind = "volume-copy"
	} else if st.InitializationRate != 0 {
		kind = "provisioned-rate"
	}
	w.text("initializationType", kind)
	w.number("progress", 0)
}

func (st status) writeEvents(w *xmlWriter) {
	events := st.events()
	if len(events) == 0 {
		return
	}
	identify := func(eventType string) {
		w.text("eventId", "evol-"+strings.TrimPrefix(st.ID, "vol-"))
		w.text("eventType", eventType)
	}
	writeSet(w, "eventsSet", events, func(eventType string) {
		identify(eventType)
		w.text("description", "The volume's status checks found: "+eventType)
		w.time("notBefore", st.at)
	})
	if st.Impaired {
		writeSet(w, "actionsSet", one(dataInconsistency), func(eventType string) {
			identify(eventType)
			w.text("code", "enable-volume-io")
			w.text("description", "Enable I/O, and check the data.")
		})
	}
}
