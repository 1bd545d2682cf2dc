package verify

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/internal/iam"
)

const (
	// PlanLifetime is how long a plan may wait to be run. A cleanup tells from a run's id when the run must have ended.
	PlanLifetime = 30 * time.Minute

	// runTag is on everything that a run creates, with the run's id. The keys of its other tags start with it.
	runTag = iam.VerifyTag
	// mostVolumes is reached only if EC2 accepts every create that it should refuse.
	mostVolumes   = 30
	mostFreeSlots = 40
)

// Options name the instances that a run may attach its volumes to.
type Options struct {
	Instance string
	// FillInstance allows taking all the free attach slots of Instance.
	FillInstance       bool
	TerminatedInstance string
	// SecondInstance is in another zone than Instance.
	SecondInstance string
	// Disks, if set, are those of Instance.
	Disks Disks
	// ExhaustReadLimits allows bursts of reads that EC2 throttles.
	ExhaustReadLimits bool
}

var instanceID = regexp.MustCompile(`^i-([0-9a-f]{8}|[0-9a-f]{17})$`)

// Clean returns the options without capitals and surrounding spaces, or what is wrong with them.
func (o Options) Clean() (Options, error) {
	for _, id := range []*string{&o.Instance, &o.TerminatedInstance, &o.SecondInstance} {
		if *id = strings.ToLower(strings.TrimSpace(*id)); *id != "" && !instanceID.MatchString(*id) {
			return o, fmt.Errorf("%.60q is not an instance's id, such as i-0123456789abcdef0", *id)
		}
	}
	if o.FillInstance && o.Instance == "" {
		return o, errors.New("--fill-instance needs --instance")
	}
	if o.SecondInstance != "" && o.Instance == "" {
		return o, errors.New("--second-instance needs --instance")
	}
	return o, nil
}

const runTimeLayout = "20060102-150405"

var runID = regexp.MustCompile(`^\d{8}-\d{6}-[0-9a-f]{6}$`)

// NewRunID returns an id that holds the time of the run's start.
func NewRunID(start time.Time) string { return start.UTC().Format(runTimeLayout) + "-" + randomHex(3) }

// CheckRunID fails for anything but a run's id. In a filter, a wildcard would match other runs.
func CheckRunID(id string) error {
	if !runID.MatchString(id) {
		return fmt.Errorf("%.60q is not a run's id, such as 20260131-120000-1a2b3c: --cleanup alone lists them", id)
	}
	return nil
}

func randomHex(bytes int) string {
	b := make([]byte, bytes)
	_, _ = rand.Read(b) // It never fails.
	return hex.EncodeToString(b)
}

// Plan is a run that has not begun.
type Plan struct {
	RunID string

	*client
	options   Options
	questions []question
	zone      string
	// Each of these has the reason why it is missing, if it is.
	otherZone, thirdZone         lookup[string]
	instance, second, terminated lookup[types.Instance]
	freeSlots                    lookup[int]
}

type lookup[T any] struct {
	value T
	err   error
}

// NewPlan only reads. A missing permission is not an error: the questions that need it are not asked.
func NewPlan(ctx context.Context, api *ec2.Client, o Options) (*Plan, error) {
	p := &Plan{client: newClient(api), options: o, questions: allQuestions()}
	zones, zonesErr := p.readZones(ctx)
	p.instance.value, p.instance.err = p.readInstance(ctx, "--instance", o.Instance, types.InstanceStateNameRunning, types.InstanceStateNameStopped)
	p.terminated.value, p.terminated.err = p.readInstance(ctx, "--terminated-instance", o.TerminatedInstance, types.InstanceStateNameTerminated)
	p.second.value, p.second.err = p.readInstance(ctx, "--second-instance", o.SecondInstance, types.InstanceStateNameRunning, types.InstanceStateNameStopped)
	p.freeSlots.value, p.freeSlots.err = p.countFreeSlots(ctx)
	for _, err := range []error{zonesErr, p.instance.err, p.second.err, p.terminated.err, p.freeSlots.err} {
		if _, skipped := errors.AsType[*notAsked](err); err != nil && !skipped && !hasCode(err, codeUnauthorized) {
			return nil, err
		}
	}
	if len(zones) == 0 {
		zones = []string{api.Options().Region + "a"}
	}
	p.zone = cmp.Or(zoneOf(p.instance.value), zones[0])
	if zoneOf(p.second.value) == p.zone {
		return nil, fmt.Errorf("--second-instance must be in another zone than --instance, and both are in %s", p.zone)
	}
	p.otherZone = pickZone(append([]string{zoneOf(p.second.value)}, zones...), zonesErr, "the region has one zone", p.zone)
	p.thirdZone = pickZone(zones, zonesErr, "the region has no third zone", p.zone, p.otherZone.value)
	p.RunID = NewRunID(p.now())
	return p, nil
}

// pickZone returns the first zone that is not taken.
func pickZone(zones []string, err error, ifNone string, taken ...string) lookup[string] {
	i := slices.IndexFunc(zones, func(zone string) bool { return zone != "" && !slices.Contains(taken, zone) })
	if i < 0 || err != nil {
		return lookup[string]{err: cmp.Or(err, error(&notAsked{reason: ifNone}))}
	}
	return lookup[string]{value: zones[i]}
}

func zoneOf(instance types.Instance) string {
	if instance.Placement == nil {
		return ""
	}
	return aws.ToString(instance.Placement.AvailabilityZone)
}

func (p *Plan) readZones(ctx context.Context) (names []string, err error) {
	r, err := call(ctx, p.client, "DescribeAvailabilityZones", p.ec2.DescribeAvailabilityZones, &ec2.DescribeAvailabilityZonesInput{})
	if err != nil {
		return nil, err
	}
	for _, zone := range r.out.AvailabilityZones {
		if cmp.Or(aws.ToString(zone.ZoneType), "availability-zone") == "availability-zone" {
			names = append(names, aws.ToString(zone.ZoneName))
		}
	}
	slices.Sort(names)
	return names, nil
}

func (p *Plan) readInstance(ctx context.Context, flag, id string, states ...types.InstanceStateName) (types.Instance, error) {
	if id == "" {
		return types.Instance{}, &notAsked{fmt.Sprintf("it needs a %s instance", states[0]), "Name one with " + flag + "."}
	}
	r, err := call(ctx, p.client, "DescribeInstances", p.ec2.DescribeInstances, &ec2.DescribeInstancesInput{Filters: filter("instance-id", id)})
	if err != nil {
		return types.Instance{}, err
	}
	if len(r.out.Reservations) == 0 || len(r.out.Reservations[0].Instances) == 0 {
		return types.Instance{}, fmt.Errorf("EC2 in %s does not know %s: check %s, --region and AWS_PROFILE", p.ec2.Options().Region, id, flag)
	}
	instance := r.out.Reservations[0].Instances[0]
	if state := cmp.Or(instance.State, &types.InstanceState{}).Name; !slices.Contains(states, state) {
		return types.Instance{}, fmt.Errorf("%s is %s: %s needs one that is %s", id, state, flag, states[0])
	}
	return instance, nil
}

func (p *Plan) countFreeSlots(ctx context.Context) (int, error) {
	if !p.options.FillInstance {
		return 0, &notAsked{"it takes every free attach slot of an instance", "Pass --fill-instance, with an --instance that runs nothing you need."}
	}
	if p.instance.err != nil {
		return 0, p.instance.err
	}
	instance := p.instance.value
	r, err := call(ctx, p.client, "DescribeInstanceTypes", p.ec2.DescribeInstanceTypes,
		&ec2.DescribeInstanceTypesInput{InstanceTypes: []types.InstanceType{instance.InstanceType}})
	if err != nil {
		return 0, err
	}
	limit := 0
	if found := r.out.InstanceTypes; len(found) == 1 && found[0].EbsInfo != nil {
		limit = int(aws.ToInt32(found[0].EbsInfo.MaximumEbsAttachments))
	}
	free := limit - len(instance.BlockDeviceMappings)
	if free < 1 || free > mostFreeSlots {
		return 0, fmt.Errorf("--fill-instance needs an instance with 1 to %d free attach slots, and this %s has %d", mostFreeSlots, instance.InstanceType, max(free, 0))
	}
	return free, nil
}

// Creates says what the run will make and do.
func (p *Plan) Creates() []string {
	lines := []string{
		fmt.Sprintf("Up to %d encrypted volumes, nearly all in %s: of 1 to 6 GiB and mostly gp3, and for a moment one gp2 of %d GiB. "+
			"Up to two are clones, of the five at a time that a region allows. Up to six are Multi-AZ.",
			mostVolumes, p.zone, convertedGiB),
		"Up to five snapshots. One gets a governance lock for some seconds, if a dry run shows that it can be unlocked.",
	}
	if p.instance.err == nil {
		lines = append(lines, fmt.Sprintf("Attachments to %s, which take up to three of its slots for a few minutes. Nothing is mounted.", p.options.Instance),
			"Group snapshots of the run's volume there, if dry runs show that these credentials cannot snapshot yours.")
	}
	if p.options.ExhaustReadLimits {
		lines = append(lines, fmt.Sprintf("Three bursts of up to %d reads. Each gets the region's other readers in this account throttled for a second or so.", longestBurst))
	}
	if p.options.Disks != nil {
		lines = append(lines, "Writes of 4 MiB at most, from this machine to two of those volumes.")
	}
	if p.second.err == nil {
		lines = append(lines, fmt.Sprintf("One attachment to %s, for some seconds.", p.options.SecondInstance))
	}
	if p.freeSlots.err == nil {
		lines = append(lines, fmt.Sprintf("%d more volumes of 1 GiB, attached to %s until it is full. Meanwhile nothing else can attach to it.", p.freeSlots.value+1, p.options.Instance))
	}
	if p.terminated.err == nil {
		lines = append(lines, fmt.Sprintf("One attach to the terminated %s, for EC2 to refuse.", p.options.TerminatedInstance))
	}
	return lines
}

// Terms says what the run keeps to, and what it costs.
func (p *Plan) Terms() string {
	return fmt.Sprintf("Each volume and snapshot has the tag %s=%s, and nothing without it is changed. "+
		"At us-east-1's prices for gp3 the run costs under $0.05, and what a killed run leaves under $1.50 a day. It takes from two to about ten minutes.", runTag, p.RunID)
}
