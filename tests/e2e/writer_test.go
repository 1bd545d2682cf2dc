package e2e

import (
	"fmt"
	"strconv"

	"github.com/cleat/cleat/tests/internal/cluster"
)

const (
	// The writer ends at its first failed write, and is not restarted.
	writeForEver = `trap "exit 0" TERM; i=0; while :; do i=$((i+1)); echo $i >>/data/log; sync /data/log; sleep 0.2; done`
	countLines   = `awk '$1 != NR { exit 1 } END { print NR }' /data/log`
)

// A writer follows a pod that runs writeForEver.
type writer struct {
	*cluster.Cluster
	pod   string
	lines int
}

// wantWriting waits until the writer's log has grown, with no line missing.
func (w *writer) wantWriting() {
	w.Eventually("the pod "+w.pod+" has gone on writing", func() error {
		out, err := w.TryExec(w.pod, countLines)
		if err != nil {
			return err
		}
		lines, _ := strconv.Atoi(out)
		if lines <= w.lines {
			return fmt.Errorf("its log has %s lines", out)
		}
		w.lines = lines
		return nil
	})
}
