// Package account connects to a cluster's AWS account with the user's credentials. It fails fast if there are none.
package account

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials/ec2rolecreds"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/sts"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/serverclock"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/pkg/cloud"
	"github.com/cleat/cleat/pkg/volume"
)

// Mode says whether to call AWS.
type Mode string

// The modes.
const (
	Auto Mode = "auto" // if there are credentials
	On   Mode = "on"   // always: a failure is an error, and the instance's role is waited for
	Off  Mode = "off"
)

const (
	// optionalReadTimeout bounds the reads that a command can do without, so that it still answers while EC2 throttles.
	optionalReadTimeout = 6 * time.Second
	timeoutPerVolume    = 3 * time.Millisecond
	// metadataTimeout is far longer than the metadata service needs on an instance.
	metadataTimeout = 500 * time.Millisecond
	sampleSize      = 20
	laterPageSize   = 500
)

var (
	errOff           = errors.New("--aws is off")
	errNoCredentials = errors.New("no AWS credentials were found (set AWS_PROFILE or keys; for an instance's role, pass --aws=on)")
	errTimeout       = errors.New("EC2 did not answer in time")
	errNoRegion      = errors.New("the AWS region is not known: pass --region")
)

// Options say how to reach AWS, beyond the SDK's standard settings.
type Options struct {
	Mode   Mode
	Region string
	// OnEC2 says that this machine is an instance, so that its metadata service is worth asking.
	OnEC2 bool
}

// OnEC2 reports whether the firmware says that this is an EC2 instance. It works only on Linux.
func OnEC2() bool {
	vendor, _ := os.ReadFile("/sys/devices/virtual/dmi/id/sys_vendor")
	return strings.TrimSpace(string(vendor)) == "Amazon EC2"
}

// Account is EBS in the cluster's region, with the user's credentials.
type Account struct {
	*cloud.Cloud
	Region string

	settings aws.Config
	endpoint string
	nodes    []volume.InstanceID
	clock    serverclock.Clock
}

// Open finds credentials and the region, and makes no call to EC2. The cluster may be nil.
func (o Options) Open(ctx context.Context, cluster *kubeapi.Cluster) (*Account, error) {
	if o.Mode == Off {
		return nil, errOff
	}
	a := &Account{}
	// The nodes' region wins over the user's default region.
	region := cmp.Or(strings.ToLower(strings.TrimSpace(o.Region)), a.sampleNodes(ctx, cluster))
	terminal.SetProgress(ctx, "Looking for AWS credentials")
	config, err := cloud.Connection{Region: func(context.Context) (string, error) { return region, nil }}.Load(ctx)
	if err != nil {
		return nil, err
	}
	if err := o.checkCredentials(ctx, config.AWS.Credentials); err != nil {
		return nil, err
	}
	if config.AWS.Region = cmp.Or(region, config.AWS.Region); config.AWS.Region == "" {
		return nil, errNoRegion
	}
	a.Region, a.settings, a.endpoint = config.AWS.Region, config.AWS, config.Endpoint
	config.AWS.APIOptions = append(slices.Clip(config.AWS.APIOptions), a.observeClock)
	a.Cloud = cloud.New(config)
	return a, nil
}

// sampleNodes stores the instances of a few nodes that Cleat serves, and returns the cluster's region. EC2 hides the
// instances of Auto Mode and HyperPod. It ignores errors, since not every user may list nodes.
func (a *Account) sampleNodes(ctx context.Context, cluster *kubeapi.Cluster) (region string) {
	if cluster == nil {
		return ""
	}
	for options := (metav1.ListOptions{Limit: sampleSize}); ; options.Limit = laterPageSize {
		nodes, err := cluster.CoreV1().Nodes().List(ctx, options)
		if err != nil {
			return region
		}
		for i := range nodes.Items {
			node := &nodes.Items[i]
			id := kubeapi.InstanceOf(node)
			if id != "" {
				region = cmp.Or(region, node.Labels[corev1.LabelTopologyRegion])
			}
			if id != "" && kubeapi.Serves(node) && len(a.nodes) < sampleSize {
				a.nodes = append(a.nodes, id)
			}
		}
		if options.Continue = nodes.Continue; options.Continue == "" || len(a.nodes) > 0 {
			return region
		}
	}
}

func (o Options) checkCredentials(ctx context.Context, provider aws.CredentialsProvider) error {
	// The SDK's last resort is the metadata service. Off EC2, that call hangs for seconds.
	fromMetadata := aws.IsCredentialsProvider(provider, (*ec2rolecreds.Provider)(nil)) && o.Mode == Auto
	if fromMetadata {
		if !o.OnEC2 {
			return errNoCredentials
		}
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, metadataTimeout)
		defer cancel()
	}
	switch _, err := provider.Retrieve(ctx); {
	case err == nil:
		return nil
	case fromMetadata:
		return errNoCredentials
	default:
		return fmt.Errorf("getting AWS credentials: %w", err)
	}
}

// CheckNodes fails if EC2 knows none of the cluster's nodes. In another account every volume would seem to be gone.
// It returns false if there was no node to ask about.
func (a *Account) CheckNodes(ctx context.Context) (sameAccount bool, err error) {
	if len(a.nodes) == 0 {
		return false, nil
	}
	terminal.SetProgress(ctx, "Asking EC2 about the cluster's nodes")
	found, err := a.Instances(ctx, a.nodes)
	if err == nil && len(found) == 0 {
		err = fmt.Errorf("EC2 in %s knows none of this cluster's nodes, so your credentials seem to be for another account: set AWS_PROFILE or --region", a.Region)
	}
	return err == nil, err
}

// EC2 returns the SDK's own client, which neither paces its calls nor allows for stale reads.
func (a *Account) EC2() *ec2.Client {
	return ec2.NewFromConfig(a.settings, func(o *ec2.Options) {
		if a.endpoint != "" {
			o.BaseEndpoint = &a.endpoint
		}
	})
}

// Identity is the ARN of whoever the credentials belong to.
func (a *Account) Identity(ctx context.Context) (string, error) {
	out, err := sts.NewFromConfig(a.settings).GetCallerIdentity(ctx, &sts.GetCallerIdentityInput{})
	if err != nil {
		return "", fmt.Errorf("asking STS whose credentials these are: %w", err)
	}
	return aws.ToString(out.Arn), nil
}

// ReadOptional calls read, for EC2 data that a command can do without. volumes is how many it reads, and extends the timeout.
// A failure becomes a note for the user, or an error with --aws=on. Unless sameAccount is set, the credentials may be for
// another account, so a resource that EC2 does not show may still exist.
func (o Options) ReadOptional(ctx context.Context, cluster *kubeapi.Cluster, volumes int, read func(ctx context.Context, a *Account, sameAccount bool) error) (note string, err error) {
	a, err := o.Open(ctx, cluster)
	if err == nil {
		bounded, cancel := context.WithTimeout(ctx, optionalReadTimeout+time.Duration(volumes)*timeoutPerVolume)
		defer cancel()
		var sameAccount bool
		if sameAccount, err = a.CheckNodes(bounded); err == nil {
			terminal.SetProgress(ctx, "Asking EC2")
			err = read(bounded, a, sameAccount)
		}
		if err != nil && bounded.Err() != nil && volume.ReasonOf(err) == "" {
			err = errTimeout
		}
	}
	switch {
	case err == nil || o.Mode == Off:
		return "", nil
	case o.Mode == On || ctx.Err() != nil:
		return "", errors.New(ErrorMessage(err))
	case errors.Is(err, errNoCredentials):
		return "With AWS credentials, this would also show what EC2 says.", nil
	}
	return fmt.Sprintf("This is what Kubernetes alone says, because %s.", ErrorMessage(err)), nil
}

// OptionalStatuses returns what EC2's checks say of the volumes, or a note if the user may not read that.
func (a *Account) OptionalStatuses(ctx context.Context, ids []volume.ID) (statuses map[volume.ID]volume.Status, note string, err error) {
	if statuses, err = a.Statuses(ctx, ids); volume.ReasonOf(err) == volume.MissingPermission {
		return nil, "EC2's health checks and the state of replication are not shown: you need ec2:DescribeVolumeStatus.", nil
	}
	return statuses, "", err
}

// ErrorMessage describes a failed EC2 call to the user. It drops pkg/cloud's advice, which is about the controller's role.
func ErrorMessage(err error) string {
	message := volume.NoticeOf(err).Message
	switch volume.ReasonOf(err) {
	case volume.MissingPermission, volume.BadCredentials:
		refusal, _, _ := strings.Cut(message, "; ")
		return refusal
	case volume.Throttled:
		return "EC2 is throttling the account's calls"
	default:
		return message
	}
}
