package ec2sim

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// Error is a refusal by EC2.
type Error struct {
	Code, Message string
	status        int
}

func (e *Error) Error() string { return e.Code + ": " + e.Message }

func refuse(code, format string, args ...any) *Error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

func invalidValue(format string, args ...any) *Error {
	return refuse("InvalidParameterValue", format, args...)
}

func invalidCombination(format string, args ...any) *Error {
	return refuse("InvalidParameterCombination", format, args...)
}

func missingParameter(name string) *Error {
	return refuse("MissingParameter", "The request must contain the parameter %s", name)
}

func invalidAction(action string) *Error {
	return refuse("InvalidAction", "The action %s is not valid for this web service.", action)
}

// notFound is the error for missing resources, which are all of one kind.
func notFound(ids ...string) *Error {
	list := strings.Join(ids, ", ")
	switch {
	case strings.HasPrefix(list, "snap-"):
		return refuse("InvalidSnapshot.NotFound", "The snapshot '%s' does not exist.", list)
	case strings.HasPrefix(list, "i-") && len(ids) > 1:
		return refuse("InvalidInstanceID.NotFound", "The instance IDs '%s' do not exist", list)
	case strings.HasPrefix(list, "i-"):
		return refuse("InvalidInstanceID.NotFound", "The instance ID '%s' does not exist", list)
	default:
		return refuse("InvalidVolume.NotFound", "The volume '%s' does not exist.", list)
	}
}

var statusByCode = map[string]int{
	"AuthFailure":                http.StatusUnauthorized,
	"DryRunOperation":            http.StatusPreconditionFailed,
	"ExpiredToken":               http.StatusForbidden,
	"InsufficientVolumeCapacity": http.StatusInternalServerError,
	"InternalError":              http.StatusInternalServerError,
	"InternalFailure":            http.StatusInternalServerError,
	"InvalidClientTokenId":       http.StatusForbidden,
	"RequestLimitExceeded":       http.StatusServiceUnavailable,
	"ServerInternal":             http.StatusInternalServerError,
	"ServiceUnavailable":         http.StatusServiceUnavailable,
	"UnauthorizedOperation":      http.StatusForbidden,
	"Unavailable":                http.StatusServiceUnavailable,
}

// request is a call while it is being served.
type request struct {
	action    string
	accessKey string
	params    url.Values
	filters   []filter
	serial    int
	fault     Fault
	asOf      time.Time // The call sees resources as they were then, which models eventual consistency.

	out            xmlWriter
	created        string
	reached        []string // Further ids that it made or acted on without naming them.
	replyDelay     time.Duration
	changedNothing bool
}

func parseRequest(req *http.Request) (*request, error) {
	r := &request{}
	query := req.URL.RawQuery
	if req.Body != nil {
		defer req.Body.Close()
		body, err := io.ReadAll(http.MaxBytesReader(nil, req.Body, maxBody))
		if err != nil {
			return r, err
		}
		query = cmp.Or(string(body), query)
	}
	var err error
	if r.params, err = url.ParseQuery(query); err != nil {
		return r, err
	}
	r.action = r.get("Action")
	r.filters = parseFilters(r)
	if _, credential, ok := strings.Cut(req.Header.Get("Authorization"), "Credential="); ok {
		r.accessKey, _, _ = strings.Cut(credential, "/")
	}
	return r, nil
}

func (r *request) get(name string) string { return r.params.Get(name) }
func (r *request) has(name string) bool   { return r.params.Has(name) }
func (r *request) flag(name string) bool  { return r.get(name) == "true" }

// number returns a parameter that checkSyntax has validated, or 0 if it is absent.
func (r *request) number(name string) int {
	n, _ := strconv.Atoi(r.get(name))
	return n
}

func (r *request) list(name string) []string {
	var values []string
	for i := 1; ; i++ {
		value, ok := r.params[name+"."+strconv.Itoa(i)]
		if !ok {
			return values
		}
		values = append(values, value[0])
	}
}

// ids returns what a parameter names, whether it is a single value or a list.
func (r *request) ids(name string) []string {
	if r.has(name) {
		return r.params[name][:1]
	}
	return r.list(name)
}

func (r *request) require(names ...string) *Error {
	for _, name := range names {
		if r.get(name) == "" && !r.has(name+".1") {
			return missingParameter(name)
		}
	}
	return nil
}

var idParameters = []struct{ name, prefix, code string }{
	{"VolumeId", "vol", "InvalidVolumeID.Malformed"},
	{"SourceVolumeId", "vol", "InvalidVolumeID.Malformed"},
	{"SnapshotId", "snap", "InvalidSnapshotID.Malformed"},
	{"SourceSnapshotId", "snap", "InvalidSnapshotID.Malformed"},
	{"InstanceId", "i", "InvalidInstanceID.Malformed"},
	{groupInstance, "i", "InvalidInstanceID.Malformed"},
	{"ResourceId", "", "InvalidID"},
}

var (
	idSyntax         = regexp.MustCompile(`^(vol|snap|i)-([0-9a-f]{8}|[0-9a-f]{17})$`)
	numberParameters = []string{"Size", "Iops", "Throughput", "VolumeInitializationRate", "EbsCardIndex", "MaxResults", "LockDuration", "CoolOffPeriod"}
)

// malformedDigits are ids of 17 digits that EC2 is known to call malformed. The rest of its rule is not known.
var malformedDigits = regexp.MustCompile(`-([^0].{16}|0{17}|01{16})$`)

func (s *Sim) isWellFormed(id string) bool {
	if !idSyntax.MatchString(id) {
		return false
	}
	if s.volumes.byID[id] != nil || s.snapshots.byID[id] != nil || strings.HasPrefix(id, "i-") {
		return true
	}
	return !s.settings.Quirks.UnissuedIDsAreMalformed && !malformedDigits.MatchString(id)
}

func (s *Sim) checkSyntax(r *request) *Error {
	for _, p := range idParameters {
		for _, id := range r.ids(p.name) {
			switch {
			case strings.HasPrefix(id, p.prefix) && s.isWellFormed(id):
			case r.action == "DeleteVolume":
				return invalidValue("The volume ID '%s' is malformed", id)
			default:
				return refuse(p.code, "Invalid id: %q", id)
			}
		}
	}
	if trim := r.get("TrimOnAttach"); r.has("TrimOnAttach") && trim != enabled(true) && trim != enabled(false) {
		return invalidValue("Value (%s) for parameter trimOnAttach is invalid.", trim)
	}
	for _, name := range numberParameters {
		if !r.has(name) {
			continue
		}
		if n, err := strconv.ParseInt(r.get(name), 10, 32); err != nil || n < 0 {
			return invalidValue("Invalid value '%s' for %s", r.get(name), name)
		}
	}
	return nil
}

func (r *request) resources() []string {
	var ids []string
	for _, p := range idParameters {
		ids = append(ids, r.ids(p.name)...)
	}
	for _, f := range r.filters {
		switch f.name {
		case "volume-id", "snapshot-id", "instance-id", "attachment.instance-id":
			ids = append(ids, f.values...)
		}
	}
	return ids
}

type reply struct {
	status    int
	requestID string
	body      []byte
	fromProxy bool
}

func (r *request) reply(err *Error) reply {
	answer := reply{status: http.StatusOK, requestID: fmt.Sprintf("00000000-0000-4000-8000-%012x", r.serial)}
	var w xmlWriter
	w.WriteString(`<?xml version="1.0" encoding="UTF-8"?>`)
	writeError := func() {
		w.text("Code", err.Code)
		w.text("Message", err.Message)
	}
	switch {
	case err == nil:
		w.element(r.action+"Response", func() {
			w.text("requestId", answer.requestID)
			w.Write(r.out.Bytes())
		})
	case r.action == getCallerIdentity:
		w.element("ErrorResponse", func() {
			w.element("Error", writeError)
			w.text("RequestId", answer.requestID)
		})
	default:
		w.element("Response", func() {
			w.element("Errors", func() { w.element("Error", writeError) })
			w.text("RequestID", answer.requestID)
		})
	}
	if err != nil {
		answer.status = cmp.Or(err.status, statusByCode[err.Code], http.StatusBadRequest)
	}
	answer.body = w.Bytes()
	return answer
}
