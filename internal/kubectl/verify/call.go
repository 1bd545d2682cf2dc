package verify

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"
	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"
	"golang.org/x/time/rate"

	"github.com/cleat/cleat/internal/sleep"
)

const (
	// Each action keeps well below the refill of its bucket, which is 20 a second for a read and 5 for a mutation.
	readsPerSecond     = 4
	mutationsPerSecond = 2
	requestTimeout     = 20 * time.Second
	triesWithoutAnswer = 4
	longestBackoff     = 16 * time.Second
)

// The error codes that steer a run.
const (
	codeUnauthorized  = "UnauthorizedOperation"
	codeNoVolume      = "InvalidVolume.NotFound"
	codeNoSnapshot    = "InvalidSnapshot.NotFound"
	codeTokenMismatch = "IdempotentParameterMismatch"
	codeVolumeInUse   = "VolumeInUse"
	codeWrongState    = "IncorrectState"
	codeInstanceFull  = "AttachmentLimitExceeded"
)

var (
	throttleCodes   = []string{"RequestLimitExceeded", "Throttling", "ThrottlingException", "EC2ThrottledException"}
	credentialCodes = []string{"AuthFailure", "RequestExpired", "ExpiredToken", "InvalidClientTokenId", "SignatureDoesNotMatch"}
	capacityCodes   = []string{
		"VolumeLimitExceeded", "VolumeModificationSizeLimitExceeded", "SnapshotLimitExceeded", "InsufficientVolumeCapacity", "VolumeTypeNotAvailableInZone",
	}
)

// refusal is a call that EC2 certainly did not carry out. Any other error leaves the outcome unknown.
type refusal struct{ action, code, message string }

// deniedAction may be another than the call's: a create with tags also needs CreateTags.
var deniedAction = regexp.MustCompile(`not authorized to perform: (\w+:\w+)`)

func (r *refusal) Error() string {
	if r.code == codeUnauthorized {
		action := "ec2:" + r.action
		if match := deniedAction.FindStringSubmatch(r.message); match != nil {
			action = match[1]
		}
		return "these credentials are denied " + action
	}
	return fmt.Sprintf("EC2 refused %s (%s): %s", r.action, r.code, r.message)
}

func hasCode(err error, codes ...string) bool {
	r, ok := errors.AsType[*refusal](err)
	return ok && slices.Contains(codes, r.code)
}

func isRefusal(err error) bool {
	_, ok := errors.AsType[*refusal](err)
	return ok
}

// says reports whether a refusal's message has some words, which are in lower case.
func says(err error, words string) bool {
	r, ok := errors.AsType[*refusal](err)
	return ok && strings.Contains(strings.ToLower(r.message), words)
}

func classify(action string, err error) error {
	if err == nil {
		return nil
	}
	api, ok := errors.AsType[smithy.APIError](err)
	if !ok {
		// The SDK's own words name the endpoint and the request.
		for errors.Unwrap(err) != nil {
			err = errors.Unwrap(err)
		}
		return fmt.Errorf("EC2 did not answer %s: %s", action, err.Error())
	}
	code := api.ErrorCode()
	response, ok := errors.AsType[*smithyhttp.ResponseError](err)
	// With no code of EC2's, the answer may be a proxy's.
	byClient := ok && response.HTTPStatusCode() < http.StatusInternalServerError && code != "UnknownError"
	if byClient || code == "InsufficientVolumeCapacity" || slices.Contains(throttleCodes, code) {
		return &refusal{action, code, strings.TrimSuffix(api.ErrorMessage(), ".")}
	}
	return fmt.Errorf("EC2 failed at %s (%s): %s", action, code, api.ErrorMessage())
}

// client paces calls to EC2, and keeps what every reply shows in passing.
type client struct {
	ec2 *ec2.Client

	mu       sync.Mutex
	limiters map[string]*rate.Limiter
	callTally
	// skews holds, for each reply with a Date, EC2's clock minus ours. One of them can be half a second off.
	skews []time.Duration
}

func newClient(api *ec2.Client) *client {
	return &client{ec2: api, limiters: map[string]*rate.Limiter{}}
}

func isRead(action string) bool { return strings.HasPrefix(action, "Describe") }

// isIdempotent counts on every create having a client token.
func isIdempotent(action string) bool {
	return isRead(action) || slices.Contains([]string{"CreateVolume", "CopyVolumes", "CreateTags"}, action)
}

func (c *client) pace(ctx context.Context, action string) error {
	c.mu.Lock()
	if c.limiters[action] == nil {
		perSecond := mutationsPerSecond
		if isRead(action) {
			perSecond = readsPerSecond
		}
		c.limiters[action] = rate.NewLimiter(rate.Limit(perSecond), perSecond)
	}
	delay := c.limiters[action].Reserve().Delay()
	c.mu.Unlock()
	if err := sleep.For(ctx, delay); err != nil {
		return err
	}
	return ctx.Err()
}

// exchange is when a call's last try was sent and answered, on our clock.
type exchange struct {
	sent, answered time.Time
	// date is the reply's Date header, if it had one.
	date time.Time
	// lost is set if some try got no answer, and so may have taken effect.
	lost bool
}

type reply[O any] struct {
	out *O
	exchange
}

type operation[I, O any] func(context.Context, *I, ...func(*ec2.Options)) (*O, error)

// call sends a request. It tries again when it is throttled, and when an idempotent one gets no answer.
func call[I, O any](ctx context.Context, c *client, action string, send operation[I, O], in *I) (reply[O], error) {
	var r reply[O]
	for backoff, unanswered := time.Second, 0; ; backoff = min(2*backoff, longestBackoff) {
		if err := c.pace(ctx, action); err != nil {
			return r, err
		}
		sending := ctx
		if !isRead(action) {
			// After Ctrl-C the reply still tells what there is to clean up.
			sending = context.WithoutCancel(ctx)
		}
		var err error
		r, err = try(sending, action, send, in, requestTimeout)
		if err != nil && !isRefusal(err) {
			unanswered++
		} else {
			c.record(action, r.exchange, err)
		}
		r.lost = unanswered > 0
		retry := hasCode(err, throttleCodes...) || (err != nil && !isRefusal(err) && isIdempotent(action) && unanswered < triesWithoutAnswer)
		if !retry {
			return r, err
		}
		if err := sleep.For(ctx, backoff); err != nil {
			return r, err
		}
	}
}

// try sends a request once, unpaced.
func try[I, O any](ctx context.Context, action string, send operation[I, O], in *I, timeout time.Duration) (r reply[O], err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	fromEC2 := false
	r.sent = time.Now()
	r.out, err = send(ctx, in, func(o *ec2.Options) {
		next := o.HTTPClient
		o.Retryer, o.RetryMaxAttempts = aws.NopRetryer{}, 0
		o.HTTPClient = smithyhttp.ClientDoFunc(func(request *http.Request) (*http.Response, error) {
			response, err := next.Do(request)
			if err == nil {
				r.date, _ = http.ParseTime(response.Header.Get("Date"))
				fromEC2 = strings.Contains(response.Header.Get("Content-Type"), "xml")
			}
			return response, err
		})
	})
	r.answered = time.Now()
	if err == nil && !fromEC2 {
		// The SDK takes a proxy's page for an empty reply.
		return r, fmt.Errorf("the answer to %s is not EC2's: check the endpoint and the proxy", action)
	}
	return r, classify(action, err)
}

func (c *client) record(action string, e exchange, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	took := e.answered.Sub(e.sent)
	if !e.date.IsZero() {
		c.skews = append(c.skews, e.date.Add(time.Second/2).Sub(e.sent.Add(took/2)))
	}
	switch {
	case hasCode(err, throttleCodes...):
		c.throttled++
	case err != nil, action == "FailoverVolumes": // Its reply may wait for the work.
	case isRead(action):
		c.readTimes = append(c.readTimes, took)
	default:
		c.mutationTimes = append(c.mutationTimes, took)
	}
}

// callTally is what a client has counted of its calls.
type callTally struct {
	throttled                int
	readTimes, mutationTimes []time.Duration
}

func (c *client) tally() callTally {
	c.mu.Lock()
	defer c.mu.Unlock()
	return callTally{c.throttled, slices.Clone(c.readTimes), slices.Clone(c.mutationTimes)}
}

// skew is EC2's clock minus ours, or false if no reply had a Date.
func (c *client) skew() (time.Duration, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.skews) == 0 {
		return 0, false
	}
	return slices.Sorted(slices.Values(c.skews))[len(c.skews)/2], true
}

// now is the time by EC2's clock, as far as that is known.
func (c *client) now() time.Time {
	skew, _ := c.skew()
	return time.Now().Add(skew)
}

// mutate is call for a resource that is known to exist, so that NotFound only means that EC2 does not know it yet.
func mutate[I, O any](ctx context.Context, c *client, action string, send operation[I, O], in *I) (reply[O], error) {
	for lost := false; ; {
		r, err := call(ctx, c, action, send, in)
		lost = lost || r.lost
		if r.lost = lost; !hasCode(err, codeNoVolume, codeNoSnapshot) {
			return r, err
		}
		if err := sleep.For(ctx, time.Second); err != nil {
			return r, err
		}
	}
}

// allowed turns the answer to a dry run into nil if the call is allowed.
func allowed(err error) error {
	if hasCode(err, "DryRunOperation") {
		return nil
	}
	return err
}

func filter(name string, values ...string) []types.Filter {
	return []types.Filter{{Name: &name, Values: values}}
}

func tagValue(tags []types.Tag, key string) (string, bool) {
	for _, tag := range tags {
		if aws.ToString(tag.Key) == key {
			return aws.ToString(tag.Value), true
		}
	}
	return "", false
}

// observation is what a read showed. It was sent with its first page, and answered with its last.
type observation[T any] struct {
	items          []T
	sent, answered time.Time
}

// readAll follows a read's pages.
func readAll[T any](page func(token *string) ([]T, *string, exchange, error)) (o observation[T], err error) {
	var token *string
	for seen := map[string]bool{}; ; {
		items, next, e, err := page(token)
		if err != nil {
			return o, err
		}
		if token == nil {
			o.sent = e.sent
		}
		o.items, o.answered = append(o.items, items...), e.answered
		if aws.ToString(next) == "" {
			return o, nil
		}
		if seen[*next] {
			return o, errors.New("EC2 gave the same page token twice")
		}
		token, seen[*next] = next, true
	}
}

func (c *client) readVolumes(ctx context.Context, filters []types.Filter) (observation[types.Volume], error) {
	return readAll(func(token *string) ([]types.Volume, *string, exchange, error) {
		r, err := call(ctx, c, "DescribeVolumes", c.ec2.DescribeVolumes, &ec2.DescribeVolumesInput{Filters: filters, NextToken: token})
		if err != nil {
			return nil, nil, r.exchange, err
		}
		return r.out.Volumes, r.out.NextToken, r.exchange, nil
	})
}

func (c *client) readSnapshots(ctx context.Context, filters []types.Filter) (observation[types.Snapshot], error) {
	return readAll(func(token *string) ([]types.Snapshot, *string, exchange, error) {
		r, err := call(ctx, c, "DescribeSnapshots", c.ec2.DescribeSnapshots,
			&ec2.DescribeSnapshotsInput{Filters: filters, OwnerIds: []string{"self"}, NextToken: token})
		if err != nil {
			return nil, nil, r.exchange, err
		}
		return r.out.Snapshots, r.out.NextToken, r.exchange, nil
	})
}

func (c *client) readModifications(ctx context.Context, filters []types.Filter) (observation[types.VolumeModification], error) {
	return readAll(func(token *string) ([]types.VolumeModification, *string, exchange, error) {
		r, err := call(ctx, c, "DescribeVolumesModifications", c.ec2.DescribeVolumesModifications,
			&ec2.DescribeVolumesModificationsInput{Filters: filters, NextToken: token})
		if err != nil {
			return nil, nil, r.exchange, err
		}
		return r.out.VolumesModifications, r.out.NextToken, r.exchange, nil
	})
}
