package volume

// io2Throughput is the most MiB/s of a type whose throughput follows from its IOPS.
const io2Throughput = 4000

// SustainedThroughput is the MiB/s that a volume can keep up, also if its type has no such setting. It is 0 if that is not known.
func (s Settings) SustainedThroughput() int32 {
	if s.Type == gp2 {
		return max(128, impliedThroughput(s))
	}
	return min(impliedThroughput(s), max(io2Throughput, s.Throughput))
}

// Faster returns settings that come as near to the wanted IOPS and MiB/s as the volume's own type can, or else gp3 or io2.
// It keeps at least the size and the speed that the volume has. It returns false if no known type does better.
func (s Settings) Faster(iops, throughput int32) (Settings, bool) {
	if _, known := typeLimits[s.Type]; !known {
		return s, false
	}
	had := s.SustainedThroughput()
	for _, t := range []Type{s.Type, gp3, io2} {
		l := typeLimits[t]
		if l.maxIOPS == 0 || t == gp3 && typeLimits[s.Type].needsIOPS() {
			continue
		}
		next := Settings{Type: t, SizeGiB: max(s.SizeGiB, l.minGiB), IOPS: max(iops, s.IOPS, l.minIOPS)}
		if l.maxThroughput != 0 {
			next.Throughput = min(max(throughput, had, gp3Baseline), l.maxThroughput)
			next.IOPS = max(next.IOPS, 4*next.Throughput)
		} else if throughput > had || t != s.Type {
			next.IOPS = max(next.IOPS, 4*min(max(throughput, had), io2Throughput))
		}
		if next.IOPS = min(next.IOPS, l.maxIOPS); next.IOPS > l.baselineIOPS {
			next.SizeGiB = max(next.SizeGiB, (next.IOPS+l.iopsPerGiB-1)/l.iopsPerGiB)
		}
		if iops > s.IOPS && next.IOPS > s.IOPS || throughput > had && next.SustainedThroughput() > had {
			return next, true
		}
	}
	return s, false
}
