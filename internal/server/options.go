// Package server is what the two plugins share as programs: common flags, logging,
// the CSI socket, health and metrics endpoints, tracing, and a clean stop.
package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/spf13/pflag"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/server/version"
)

// Options are the flags that both plugins take.
type Options struct {
	Driver          keys.Driver
	Endpoint        string
	HTTPEndpoint    string
	HealthEndpoint  string
	MetricsCertFile string
	MetricsKeyFile  string
	Kubeconfig      string
	MetadataSources []string
	Tracing         bool
	LoggingFormat   string
	Verbosity       int
}

// AddFlags declares the common flags.
func (o *Options) AddFlags(fs *pflag.FlagSet) {
	fs.Var(&o.Driver, "driver-name", "CSI driver name; any other than the default makes a trial, which runs beside the present driver")
	fs.StringVar(&o.Endpoint, "endpoint", cmp.Or(os.Getenv("CSI_ENDPOINT"), "unix:///tmp/csi.sock"), "CSI socket, unix://PATH or tcp://HOST:PORT; also CSI_ENDPOINT")
	fs.StringVar(&o.HTTPEndpoint, "http-endpoint", "", "address for /metrics, /healthz and /readyz, such as :3301")
	fs.StringVar(&o.HealthEndpoint, "health-endpoint", "", "address for /healthz and /readyz alone, never with TLS, such as :9808")
	fs.StringVar(&o.MetricsCertFile, "metrics-cert-file", "", "certificate that turns on TLS for --http-endpoint")
	fs.StringVar(&o.MetricsKeyFile, "metrics-key-file", "", "key of --metrics-cert-file")
	fs.StringVar(&o.Kubeconfig, "kubeconfig", "", "kubeconfig to use in place of the pod's service account")
	fs.StringSliceVar(&o.MetadataSources, "metadata-sources", []string{"imds", "kubernetes"}, "where to learn about this instance: imds, kubernetes, metadata-labeler")
	fs.BoolVar(&o.Tracing, "enable-otel-tracing", false, "send OpenTelemetry traces, as the OTEL_* variables say")
	fs.StringVar(&o.LoggingFormat, "logging-format", "text", "text or json")
	fs.IntVarP(&o.Verbosity, "v", "v", 0, "log level: 4 and above also logs every request")
	ignoreKlogFlags(fs)
}

// ignoreKlogFlags declares the other logging flags of aws-ebs-csi-driver, so that a takeover which has one still starts.
func ignoreKlogFlags(fs *pflag.FlagSet) {
	const why = "it has no effect: each line goes to standard error at once, as --v and --logging-format say"
	for _, name := range []string{"logtostderr", "log-text-split-stream", "log-json-split-stream"} {
		fs.Bool(name, false, why)
		_ = fs.MarkDeprecated(name, why) // fails only for an unknown flag
	}
	for _, name := range []string{"vmodule", "log-flush-frequency", "log-text-info-buffer-size", "log-json-info-buffer-size"} {
		fs.String(name, "", why)
		_ = fs.MarkDeprecated(name, why)
	}
}

// Refuse declares a flag of aws-ebs-csi-driver that Cleat does not support, so that using it says why.
// The flag may still be set to false.
func Refuse(fs *pflag.FlagSet, name, why string) {
	fs.BoolFunc(name, why, func(value string) error {
		if strings.EqualFold(strings.TrimSpace(value), "false") {
			return nil
		}
		return errors.New(why)
	})
	fs.Lookup(name).Hidden = true
}

// Main parses the command line and runs the program until it ends or is told to stop.
// The first argument may be one of the commands; the first of them is the default.
func Main(fs *pflag.FlagSet, summary string, commands []string, run func(ctx context.Context, command string) error) {
	showVersion := fs.Bool("version", false, "print the version")
	help := fs.BoolP("help", "h", false, "print this help")
	command, err := parse(fs, commands, os.Args[1:])
	switch {
	case err != nil:
		fmt.Fprintf(os.Stderr, "%s: %v\nSee --help.\n", fs.Name(), err)
		os.Exit(2)
	case *help:
		fmt.Printf("%s\n\nUsage: %s [%s] [flags]\n\n%s", summary, fs.Name(), strings.Join(commands, "|"), fs.FlagUsages())
		return
	case *showVersion:
		fmt.Println(fs.Name(), version.String())
		return
	}

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err = run(ctx, command)
	stopped := ctx.Err() != nil && errors.Is(err, context.Canceled)
	stop()
	if err != nil && !stopped {
		fmt.Fprintf(os.Stderr, "%s: %v\n", fs.Name(), err)
		os.Exit(1)
	}
}

func parse(fs *pflag.FlagSet, commands, args []string) (command string, err error) {
	fs.VisitAll(func(f *pflag.Flag) {
		if f.Value.Type() == "int" {
			f.Value = decimal{f.Value}
		}
	})
	if err := fs.Parse(args); err != nil {
		return "", err
	}
	switch rest := fs.Args(); {
	case len(rest) == 0:
		return commands[0], nil
	case len(rest) > 1:
		return "", fmt.Errorf("unexpected argument %q; a true or false flag takes its value after =", rest[1])
	case !slices.Contains(commands, rest[0]):
		return "", fmt.Errorf("command %q is not supported: this program runs %s", rest[0], strings.Join(commands, " or "))
	default:
		return rest[0], nil
	}
}

// decimal is an integer flag that reads 010 as ten. pflag would take it for octal.
type decimal struct{ pflag.Value }

func (d decimal) Set(text string) error {
	if n, err := strconv.Atoi(strings.TrimSpace(text)); err == nil {
		text = strconv.Itoa(n)
	}
	return d.Value.Set(text)
}
