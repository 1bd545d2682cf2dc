// Command up is `make cluster`: the test cluster, for trying Cleat by hand.
package main

import (
	"fmt"
	"os"

	"github.com/spf13/pflag"

	"github.com/cleat/cleat/tests/internal/cluster"
)

func main() {
	cluster.RunIfFaultCommand()
	options := cluster.Options{Snapshots: true, SecondZone: true}
	pflag.BoolVar(&options.NoInstall, "no-install", false, "leave Cleat out")
	pflag.BoolVar(&options.Predecessor, "predecessor", false, "install a stand-in for aws-ebs-csi-driver in place of Cleat, to try a trial or a takeover")
	pflag.StringArrayVar(&options.Images, "image", nil, "a further image archive for the nodes")
	pflag.StringArrayVar(&options.Install.ControllerArgs, "controller-arg", nil, "a further flag for the controller")
	pflag.StringArrayVar(&options.Install.NodeArgs, "node-arg", nil, "a further flag for the node plugin")
	pflag.Parse()
	cluster.Main(func() int {
		if err := cluster.Interactive(options); err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
		return 0
	})
}
