package cluster

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
)

// CutOffZone has EC2 lose a zone, and its nodes lose the network, until restore is called. Their pods keep writing.
func (c *Cluster) CutOffZone(zone string) (restore func()) {
	c.t.Helper()
	c.mustBeFresh()
	undo, err := c.cutOff(zone)
	c.Must(err)
	return sync.OnceFunc(func() { c.Must(undo()) })
}

func (s *testbed) cutOff(zone string) (restore func() error, _ error) {
	link := func(master string) (err error) {
		for _, m := range s.machines {
			if m.Zone == zone {
				err = errors.Join(err, s.shell("ip link set "+m.Name+" "+master))
			}
		}
		return err
	}
	restoreEC2 := s.EC2.CutOff(zone)
	return func() error {
		restoreEC2()
		return link("master br0")
	}, link("nomaster")
}

func parseZone(zone string) (string, error) {
	if zone = strings.ToLower(strings.TrimSpace(zone)); zone != Zone && zone != Zone2 {
		return "", fmt.Errorf("there is no zone %q: %s has node1 and node2, and %s has node3", zone, Zone, Zone2)
	}
	return zone, nil
}

func (s *testbed) cutOffZone(_ context.Context, name string) (string, error) {
	zone, err := parseZone(name)
	if err != nil {
		return "", err
	}
	if s.restoreZones[zone] != nil {
		return "", fmt.Errorf("%s is cut off already: restore-zone %[1]s undoes that", zone)
	}
	s.restoreZones[zone], err = s.cutOff(zone)
	return fmt.Sprintf("%s is cut off. Its pods keep writing, EC2 says that its instances run, and no detach there ends. Undo: restore-zone %[1]s", zone), err
}

func (s *testbed) restoreZone(_ context.Context, name string) (string, error) {
	zone, err := parseZone(name)
	if err != nil {
		return "", err
	}
	restore := s.restoreZones[zone]
	if restore == nil {
		return "", fmt.Errorf("%s is not cut off", zone)
	}
	delete(s.restoreZones, zone)
	return zone + " is back, and the standbys there are catching up.", restore()
}
