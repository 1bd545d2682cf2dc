package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cleat/cleat/internal/ec2sim"
)

// A faultCommand breaks or repairs something in an interactive cluster. It takes one argument, and says what it did.
type faultCommand struct {
	name, argument, help string
	run                  func(s *testbed, ctx context.Context, argument string) (string, error)
}

func (c faultCommand) usage() string { return c.name + " " + c.argument }

var faultCommands = []faultCommand{
	{"kill-node", "NODE", "ends all of a node's processes; its instance keeps running", (*testbed).killNode},
	{"terminate-instance", "NODE", "kills a node and terminates its instance", (*testbed).terminateInstance},
	{"start-node", "NODE", "starts a dead node, on a new instance if its own is terminated", (*testbed).startNode},
	{"cut-off-zone", "ZONE", "cuts a zone off from the API and from EC2, while its pods keep writing", (*testbed).cutOffZone},
	{"restore-zone", "ZONE", "brings a zone back", (*testbed).restoreZone},
	{"disable-io", "CLAIM", "has EBS disable a volume's I/O", (*testbed).disableIO},
	{"enable-io", "CLAIM", "enables a volume's I/O", (*testbed).enableIO},
	{"desync-standby", "CLAIM", "puts a Multi-AZ volume's standby out of sync", (*testbed).desyncStandby},
	{"sync-standby", "CLAIM", "puts a standby back in sync", (*testbed).syncStandby},
	{"throttle-ec2", "PERCENT|off", "has another caller use up that much of EC2's request limits", (*testbed).throttleEC2},
	{"disable-key", "KEY|default", "disables a KMS key; cleat-gp3 uses the default one", (*testbed).disableKey},
	{"enable-key", "KEY|default", "enables a disabled key", (*testbed).enableKey},
	{"lag-reads", "DURATION|off", "has EC2's reads show the state of that long ago, such as 30s", (*testbed).lagReads},
}

func (s *testbed) machineNamed(name string) (*machine, error) {
	i := slices.IndexFunc(s.machines, func(m *machine) bool { return m.Name == name })
	if i < 0 {
		return nil, fmt.Errorf("there is no node %q: use %s", name, strings.Join(s.options.nodeNames(), " or "))
	}
	return s.machines[i], nil
}

// pidFile has the node's process 1 while the node runs.
func (m *machine) pidFile() string { return m.path("pid") }

func (m *machine) writePID() error {
	return os.WriteFile(m.pidFile(), fmt.Append(nil, m.pid.Load()), 0o644)
}

func (m *machine) running() bool {
	_, err := os.Stat(m.pidFile())
	return err == nil
}

func (m *machine) kill() error { return errors.Join(removeCgroup(m.cgroup), os.RemoveAll(m.pidFile())) }

func (s *testbed) terminated(m *machine) bool {
	state := s.EC2.Instance(m.InstanceID).State
	return state == ec2sim.Terminated || state == ec2sim.Deleted
}

func (s *testbed) killNode(_ context.Context, name string) (string, error) {
	m, err := s.machineNamed(name)
	if err != nil {
		return "", err
	}
	if !m.running() {
		return "", fmt.Errorf("%s is down already: start-node %[1]s starts it", name)
	}
	return fmt.Sprintf("%s is down. EC2 says that %s runs, so its volumes stay. Undo: start-node %[1]s", name, m.InstanceID), m.kill()
}

func (s *testbed) terminateInstance(_ context.Context, name string) (string, error) {
	m, err := s.machineNamed(name)
	if err != nil {
		return "", err
	}
	if s.terminated(m) {
		return "", fmt.Errorf("the instance of %s is terminated already: start-node %[1]s launches a new one", name)
	}
	return fmt.Sprintf("%s is down and %s is terminated. For a new instance: start-node %[1]s", name, m.InstanceID), s.terminate(m)
}

func (s *testbed) terminate(m *machine) error {
	if err := m.kill(); err != nil {
		return err
	}
	s.EC2.UpdateInstance(m.InstanceID, func(i *ec2sim.Instance) { i.State = ec2sim.Terminated })
	return nil
}

func (s *testbed) startNode(ctx context.Context, name string) (string, error) {
	m, err := s.machineNamed(name)
	if err != nil {
		return "", err
	}
	if m.running() {
		return "", fmt.Errorf("%s is running already", name)
	}
	if s.terminated(m) {
		if err := s.replaceInstance(ctx, m); err != nil {
			return "", err
		}
	}
	if err := m.boot(); err != nil {
		return "", err
	}
	return fmt.Sprintf("%s is starting on %s.", name, m.InstanceID), m.writePID()
}

// replaceInstance first removes the old Node and its pods, as a cloud controller manager and the pod garbage collector would.
func (s *testbed) replaceInstance(ctx context.Context, m *machine) error {
	for _, args := range [][]string{
		{"node", m.Name, "--ignore-not-found"},
		{"pods", "--all-namespaces", "--field-selector=spec.nodeName=" + m.Name, "--force", "--wait=false"},
	} {
		if _, err := s.command(ctx, "", "kubectl", append([]string{"delete"}, args...)...); err != nil {
			return err
		}
	}
	if err := os.RemoveAll(m.path("lib/kubelet")); err != nil {
		return err
	}
	s.launch(m)
	return nil
}

func (s *testbed) throttleEC2(_ context.Context, share string) (string, error) {
	percent, err := strconv.ParseFloat(strings.TrimSuffix(share, "%"), 64)
	switch {
	case share == "off", err == nil && percent == 0:
		s.EC2.Update(func(settings *ec2sim.Settings) { settings.Throttle.Neighbour = 0 })
		return "EC2's request limits are the cluster's alone again.", nil
	case err == nil && percent >= 1 && percent <= 100:
		s.EC2.Update(func(settings *ec2sim.Settings) { settings.Throttle.Neighbour = percent / 100 })
		s.EC2.Drain()
		return fmt.Sprintf("Another caller has emptied EC2's request buckets, and takes %g%% of their refill. Undo: throttle-ec2 off", percent), nil
	}
	return "", fmt.Errorf("%q is not a percentage from 1 to 100: try 99, 100 to refuse every call, or off", share)
}

var kmsKey = regexp.MustCompile(`^(arn:[\w-]+:kms:\S+|alias/\S+|mrk-[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})$`)

func parseKey(key string) (string, error) {
	if key == "default" {
		return ec2sim.DefaultKMSKey, nil
	}
	if !kmsKey.MatchString(key) {
		return "", fmt.Errorf("%q is not a KMS key: give default, or the id, alias/NAME or ARN that a class has as its kmsKeyId", key)
	}
	return key, nil
}

func (s *testbed) disableKey(_ context.Context, name string) (string, error) {
	key, err := parseKey(name)
	if err != nil {
		return "", err
	}
	s.EC2.Update(func(settings *ec2sim.Settings) { settings.BadKMSKeys[key] = true })
	return fmt.Sprintf("%s is disabled. With it, creates and attaches fail; attached volumes keep working. Undo: enable-key %s", key, name), nil
}

func (s *testbed) enableKey(_ context.Context, name string) (string, error) {
	key, err := parseKey(name)
	if err != nil {
		return "", err
	}
	s.EC2.Update(func(settings *ec2sim.Settings) {
		if !settings.BadKMSKeys[key] {
			err = fmt.Errorf("%s is not disabled: spell it as you did for disable-key", name)
		}
		delete(settings.BadKMSKeys, key)
	})
	return key + " is enabled.", err
}

func (s *testbed) lagReads(_ context.Context, duration string) (string, error) {
	if duration == "off" {
		s.EC2.Update(func(settings *ec2sim.Settings) { settings.Staleness = ec2sim.Uniform(0, MaxReadLag) })
		return fmt.Sprintf("Reads lag by up to %s, as at the start.", MaxReadLag), nil
	}
	lag, err := time.ParseDuration(duration)
	if err != nil || lag < 0 {
		return "", fmt.Errorf("%q is not a duration: try 30s, 2m or off", duration)
	}
	s.EC2.Update(func(settings *ec2sim.Settings) { settings.Staleness = ec2sim.Fixed(lag) })
	return fmt.Sprintf("Reads lag by %s. Undo: lag-reads off", lag), nil
}
