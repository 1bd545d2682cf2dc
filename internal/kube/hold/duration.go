package hold

import (
	"errors"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const (
	day = 24 * time.Hour
	// maxLength keeps sums far from overflow.
	maxLength = 36500 * day
)

var (
	daysAndRest = regexp.MustCompile(`^(?:(\d{1,5})d)?([\d.][\d.hms]*)?$`)
	errDuration = errors.New("use a time such as 30m, 72h or 7d, or 0 for no hold")
)

// ParseDuration reads the length of a hold: a Go duration, which may start with whole days, as in 7d or 1d12h.
func ParseDuration(text string) (time.Duration, error) {
	parts := daysAndRest.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	// A capital M may mean months, and must not become minutes.
	if parts == nil || parts[0] == "" || strings.Contains(text, "M") {
		return 0, errDuration
	}
	days, _ := strconv.Atoi(parts[1]) // zero if there are none
	var rest time.Duration
	var err error
	if parts[2] != "" {
		rest, err = time.ParseDuration(parts[2])
	}
	if err != nil || rest > maxLength || days > int(maxLength/day) {
		return 0, errDuration
	}
	return time.Duration(days)*day + rest, nil
}
