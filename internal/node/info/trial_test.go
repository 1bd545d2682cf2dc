//go:build linux

package info

import (
	"context"
	"errors"
	"log/slog"
	"testing"
)

func TestATrialOffersFewSlotsAndFewerOnAFullNode(t *testing.T) {
	share := trialShare{most: 3, log: slog.New(slog.DiscardHandler)}
	for _, step := range []struct {
		name               string
		slots, other, want int
		err                error
	}{
		{"an empty node", 26, 0, 3, nil},
		{"room for all three", 26, 23, 3, nil},
		{"room for two", 26, 24, 2, nil},
		{"the API is down", 26, 0, 2, errors.New("down")},
		{"full, but 0 would mean no limit", 26, 26, 1, nil},
		{"no limit is still a limit for a trial", 0, 26, 3, nil},
	} {
		share.countOther = func(context.Context) (int, error) { return step.other, step.err }
		if got := share.of(t.Context(), step.slots); got != step.want {
			t.Errorf("%s: got %d, want %d", step.name, got, step.want)
		}
	}
}
