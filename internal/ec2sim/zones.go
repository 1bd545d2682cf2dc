package ec2sim

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

var compassInitials = strings.NewReplacer("north", "n", "south", "s", "east", "e", "west", "w", "central", "c", "gov", "g", "-", "")

func defaultZones(region string) []Zone {
	var zones []Zone
	for i, letter := range "abc" {
		zones = append(zones, Zone{Name: region + string(letter), ID: fmt.Sprintf("%s-az%d", compassInitials.Replace(region), i+1)})
	}
	return zones
}

func (s *Sim) zone(nameOrID string) (Zone, bool) {
	for _, zone := range s.config.Zones {
		if zone.Name == nameOrID || zone.ID == nameOrID {
			return zone, true
		}
	}
	return Zone{Name: nameOrID}, false
}

// requestedZone returns the zone that a parameter names, or its twin that ends in Id.
func (s *Sim) requestedZone(r *request, parameter string) (Zone, *Error) {
	name, id := r.get(parameter), r.get(parameter+"Id")
	spelled := strings.ToLower(parameter[:1]) + parameter[1:]
	zone, known := s.zone(cmp.Or(name, id))
	switch {
	case name != "" && id != "":
		return zone, invalidCombination("The parameter %s cannot be used with the parameter %[1]sId", spelled)
	case name == "" && id == "":
		return zone, missingParameter(spelled)
	case !known || name != zone.Name && id != zone.ID:
		return zone, refuse("InvalidZone.NotFound", "The zone '%s' does not exist.", cmp.Or(name, id))
	}
	return zone, nil
}

func (s *Sim) writeZone(w *xmlWriter, nameOrID string) {
	zone, _ := s.zone(nameOrID)
	w.text("availabilityZone", zone.Name)
	w.optionalText("availabilityZoneId", zone.ID)
}

func (s *Sim) arn(service, account, resource string) string {
	return strings.Join([]string{"arn", "aws", service, s.config.Region, account, resource}, ":")
}

func (s *Sim) checkOutpost(arn string) *Error {
	fields := strings.SplitN(arn, ":", 6)
	if arn == "" || len(fields) == 6 && fields[2] == "outposts" && fields[3] == s.config.Region && strings.HasPrefix(fields[5], "outpost/op-") {
		return nil
	}
	return invalidValue("Value (%s) for parameter outpostArn is invalid.", arn)
}

var zoneFields = fields[Zone]{
	"zone-name": func(z Zone) []string { return one(z.Name) },
	"zone-id":   func(z Zone) []string { return one(z.ID) },
	"state":     func(Zone) []string { return one("available") },
	"zone-type": func(Zone) []string { return one("availability-zone") },
}

func (s *Sim) describeZones(r *request) *Error {
	matches, err := matcher(r, zoneFields, nil)
	if err != nil {
		return err
	}
	named := slices.Concat(r.list("ZoneName"), r.list("ZoneId"))
	for _, name := range named {
		if _, known := s.zone(name); !known {
			return invalidValue("Invalid availability zone: [%s]", name)
		}
	}
	zones := slices.DeleteFunc(slices.Clone(s.config.Zones), func(z Zone) bool {
		return !matches(z) || len(named) > 0 && !slices.Contains(named, z.Name) && !slices.Contains(named, z.ID)
	})
	w := &r.out
	writeSet(w, "availabilityZoneInfo", zones, func(z Zone) {
		w.text("zoneName", z.Name)
		w.text("zoneId", z.ID)
		w.text("zoneState", "available")
		w.text("zoneType", "availability-zone")
		w.text("optInStatus", "opt-in-not-required")
		w.text("regionName", s.config.Region)
	})
	return nil
}
