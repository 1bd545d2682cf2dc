package cloud

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/cloud/internal/pace"
	"github.com/cleat/cleat/pkg/volume"
)

// code is one of EC2's error codes.
type code string

// The codes that steer an operation.
const (
	codeThrottled         code = "RequestLimitExceeded"
	codeUnauthorized      code = "UnauthorizedOperation"
	codeNoVolume          code = "InvalidVolume.NotFound"
	codeMalformedVolume   code = "InvalidVolumeID.Malformed"
	codeNoSnapshot        code = "InvalidSnapshot.NotFound"
	codeMalformedSnapshot code = "InvalidSnapshotID.Malformed"
	codeNoAttachment      code = "InvalidAttachment.NotFound"
	codeNoInstance        code = "InvalidInstanceID.NotFound"
	codeBadValue          code = "InvalidParameterValue"
	codeTokenMismatch     code = "IdempotentParameterMismatch"
	codeVolumeInUse       code = "VolumeInUse"
	codeWrongState        code = "IncorrectState"
	codeStillModifying    code = "IncorrectModificationState"
	codeModifiedTooOften  code = "VolumeModificationRateExceeded"
	codeVolumeQuota       code = "VolumeLimitExceeded"
	codeIOPSQuota         code = "MaxIOPSLimitExceeded"
	codeSnapshotTooSoon   code = "SnapshotCreationPerVolumeRateExceeded"
	codeNoCapacity        code = "InsufficientVolumeCapacity"
	codeNoCredentials     code = "NoCredentials" // ours: the call was never signed
)

var throttleCodes = []code{codeThrottled, "Throttling", "ThrottlingException", "EC2ThrottledException"}

// meaning is what an error code means to a user.
type meaning struct {
	kind   volume.Kind
	reason volume.Reason
	advice string
}

const (
	credentialsAdvice = "check the Pod Identity association, IRSA annotation or keys of the controller's service account"
	quotaAdvice       = "free some, or ask for more in the Service Quotas console"
	kmsAdvice         = "check that the key exists and is enabled, and that the controller's role has kms:CreateGrant, " +
		"kms:GenerateDataKeyWithoutPlaintext and kms:Decrypt on it"
)

var meanings = func() map[code]meaning {
	table := map[code]meaning{}
	add := func(m meaning, codes ...code) {
		for _, c := range codes {
			table[c] = m
		}
	}
	add(meaning{volume.Denied, volume.BadCredentials, credentialsAdvice},
		codeNoCredentials, "AuthFailure", "ExpiredToken", "InvalidClientTokenId", "SignatureDoesNotMatch", "MissingAuthenticationToken")
	add(meaning{volume.Denied, volume.BadCredentials, credentialsAdvice + ", and that the node's clock is right"}, "RequestExpired")
	add(meaning{kind: volume.NotFound},
		codeNoVolume, codeMalformedVolume, codeNoSnapshot, codeMalformedSnapshot, codeNoInstance, "InvalidInstanceID.Malformed")
	add(meaning{kind: volume.Invalid},
		codeBadValue, "InvalidParameter", "InvalidParameterCombination", "InvalidParameterDependency", "MissingParameter", "InvalidZone.NotFound")
	add(meaning{kind: volume.Invalid, advice: "use a class with another type, such as gp3"}, "UnknownVolumeType")
	add(meaning{volume.Invalid, volume.InvalidTag, "correct or remove the tag"}, "TagLimitExceeded", "InvalidTagKey.Malformed")
	add(meaning{kind: volume.BadToken}, "InvalidPaginationToken", "InvalidNextToken")
	add(meaning{volume.Exhausted, volume.QuotaExceeded, quotaAdvice},
		codeVolumeQuota, codeIOPSQuota, "SnapshotLimitExceeded", "VolumeModificationSizeLimitExceeded")
	add(meaning{volume.Exhausted, volume.NoCapacity, "try another zone or volume type, or try later"},
		codeNoCapacity, "VolumeTypeNotAvailableInZone")
	add(meaning{volume.Exhausted, volume.InstanceFull, "move the pod to another node; if this recurs, raise --reserved-volume-attachments"},
		"AttachmentLimitExceeded")
	add(meaning{volume.Blocked, volume.ZoneMismatch, "run the pod in the volume's zone, and give the PersistentVolume a nodeAffinity for it"},
		"InvalidVolume.ZoneMismatch")
	add(meaning{volume.Blocked, volume.KMSKeyUnusable, kmsAdvice},
		"CustomerKeyHasBeenRevoked", "InvalidKMSKey.InvalidState", "InvalidKMSKey.Id", "KmsKeyNotAccessibleFault")
	add(meaning{kind: volume.Unavailable, advice: "this passes once the earlier ones have finished"},
		"ConcurrentSnapshotLimitExceeded", "CopyVolumesLimitExceeded", "ConcurrentTagAccess", codeSnapshotTooSoon)
	return table
}()

// failure is a call that did not succeed.
type failure struct {
	action  *action
	code    code // empty if EC2 did not answer
	message string
	// refused is set if EC2 certainly did not carry out the call, and unsent if it never saw it.
	refused, unsent bool
}

func (f *failure) Error() string {
	switch {
	case f.code == codeNoCredentials:
		return fmt.Sprintf("no AWS credentials for %s: %s", f.action, f.message)
	case f.code == "":
		return fmt.Sprintf("EC2 did not answer %s: %s", f.action, f.message)
	case f.refused:
		return fmt.Sprintf("EC2 refused %s (%s): %s", f.action, f.code, f.message)
	}
	return fmt.Sprintf("EC2 failed at %s (%s): %s", f.action, f.code, f.message)
}

// classify turns an error of the SDK into one of the domain.
func classify(a *action, err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, errAbandoned) {
		return errAbandoned
	}
	f := failureOf(a, err)
	m, known := meanings[f.code]
	switch {
	case slices.Contains(throttleCodes, f.code):
		m = meaning{kind: volume.Unavailable, reason: volume.Throttled}
	case f.code == codeUnauthorized:
		m = meaning{volume.Denied, volume.MissingPermission, permissionAdvice(a, f.message)}
	case !f.refused || f.code == "":
		m = meaning{kind: volume.Unavailable}
	case !known:
		m = meaning{kind: volume.Blocked}
	case m.kind == volume.Exhausted && (a == modifyVolume || a.Name == "CreateSnapshot" || a.Name == "CreateSnapshots"):
		// The resizer and the snapshotter take ResourceExhausted for an unknown outcome.
		// They would not let the user lower the size, or delete the VolumeSnapshot.
		m.kind = volume.Blocked
	}
	if m.advice == "" {
		return m.kind.Because(m.reason, "%w", f)
	}
	return m.kind.Because(m.reason, "%w; %s", f, m.advice)
}

// encodedDetail is a long blob that only sts:DecodeAuthorizationMessage can read.
var encodedDetail = regexp.MustCompile(`(?s)\s*Encoded authorization failure message:.*`)

func failureOf(a *action, err error) *failure {
	if missing, ok := errors.AsType[credentialsError](err); ok {
		return &failure{action: a, code: codeNoCredentials, message: missing.Error(), refused: true, unsent: true}
	}
	if api, ok := errors.AsType[smithy.APIError](err); ok {
		f := &failure{action: a, code: code(api.ErrorCode())}
		f.message = strings.TrimSuffix(encodedDetail.ReplaceAllString(api.ErrorMessage(), ""), ".")
		response, ok := errors.AsType[*smithyhttp.ResponseError](err)
		byClient := ok && response.HTTPStatusCode() < http.StatusInternalServerError
		// With no code of EC2's, the answer may be a proxy's.
		f.refused = (byClient && f.code != "UnknownError") || f.code == codeNoCapacity || slices.Contains(throttleCodes, f.code)
		return f
	}
	f := &failure{action: a, message: err.Error()}
	if send, ok := errors.AsType[*smithyhttp.RequestSendError](err); ok {
		f.message = send.Err.Error()
	}
	if network, ok := errors.AsType[*net.OpError](err); ok && (network.Op == "dial" || network.Op == "proxyconnect") {
		f.refused, f.unsent = true, true
	}
	return f
}

var deniedAction = regexp.MustCompile(`not authorized to perform: (\w+:\w+)`)

func permissionAdvice(a *action, message string) string {
	name := "ec2:" + a.Name
	if match := deniedAction.FindStringSubmatch(message); match != nil {
		name = match[1]
	}
	advice := "allow " + name + " in the controller's IAM policy"
	if !a.Mutates() {
		return advice
	}
	return fmt.Sprintf("%s; if it is there, the policy wants a tag that is missing: %s=true, or %s with the value of --k8s-tag-cluster-id",
		advice, keys.TagManaged, keys.TagClusterName)
}

func throttledError(a *action) error {
	return volume.Unavailable.Because(volume.Throttled,
		"%s is throttled: the account's EC2 request limit is used up, and the call waits its turn; if this lasts, find what else calls EC2, or ask AWS for a higher limit", a)
}

func codeOf(err error) code {
	if f, ok := errors.AsType[*failure](err); ok {
		return f.code
	}
	return ""
}

func hasCode(err error, codes ...code) bool { return slices.Contains(codes, codeOf(err)) }

// mayHaveApplied reports whether a call that failed may all the same have been carried out.
func mayHaveApplied(err error) bool {
	f, ok := errors.AsType[*failure](err)
	return ok && !f.refused
}

// wasRefused reports whether EC2 itself turned the call down.
func wasRefused(err error) bool {
	f, ok := errors.AsType[*failure](err)
	return ok && f.refused && !f.unsent
}

// isTransient reports whether the same call may well succeed at once.
func isTransient(err error) bool {
	f, ok := errors.AsType[*failure](err)
	return ok && (!f.refused || f.code == "" || f.code == "ConcurrentTagAccess")
}

// retryableIfUnverified is for an operation whose earlier try may have taken effect. Without credentials,
// or the permission to read, nothing can show that it has not, so the error must not be final.
func retryableIfUnverified(err error) error {
	if f, ok := errors.AsType[*failure](err); ok && volume.KindOf(err) == volume.Denied && (!f.action.Mutates() || f.code != codeUnauthorized) {
		return volume.Unavailable.Errorf("%w", err)
	}
	return err
}

func outcomeOf(err error) pace.Outcome {
	f, ok := errors.AsType[*failure](err)
	switch {
	case ok && slices.Contains(throttleCodes, f.code):
		return pace.Throttled
	case ok && f.unsent, errors.Is(err, errAbandoned):
		return pace.NeverArrived
	}
	return pace.TookToken
}

// mustWait reports whether a modification was refused for when it came, and not for what it asked.
func mustWait(err error) bool {
	return hasCode(err, codeStillModifying, codeWrongState) || modifiedTooOften(err)
}

// EC2 tells the following cases apart only by their wording.

func says(err error, c code, words string) bool {
	f, ok := errors.AsType[*failure](err)
	return ok && f.code == c && strings.Contains(strings.ToLower(f.message), words)
}

// refusedForVolumeState reports whether an attach was refused for the state of the volume. That of the instance can have the same code.
func refusedForVolumeState(err error) bool {
	return hasCode(err, codeVolumeInUse, codeWrongState) && !says(err, codeWrongState, "'running'")
}

func deviceNameTaken(err error) bool {
	return says(err, codeBadValue, "already in use") || hasCode(err, "InvalidDevice.InUse")
}

// modifiedTooOften allows for another code: the one known is from the time of the six-hour cooldown.
func modifiedTooOften(err error) bool {
	return hasCode(err, codeModifiedTooOften) || says(err, codeOf(err), "modification rate")
}

// tokenOfDeletedVolume and provesDetached only save time: without them, reads come to the same answer.
func tokenOfDeletedVolume(err error) bool { return says(err, codeTokenMismatch, "deleted") }

func provesDetached(err error) bool {
	return says(err, codeWrongState, "'available'") || hasCode(err, codeNoAttachment)
}

func refusedWhileAttaching(err error) bool { return says(err, codeWrongState, "'attaching'") }

// refusedInTransition reports whether a detach was refused for an attachment that is on its way in or out.
func refusedInTransition(err error) bool {
	return refusedWhileAttaching(err) || says(err, codeWrongState, "'detaching'") || says(err, codeWrongState, "'busy'")
}

// credentialsError marks a failure to get credentials, which the SDK reports only in words.
type credentialsError struct{ error }

type markedCredentials struct{ aws.CredentialsProvider }

func (m markedCredentials) Retrieve(ctx context.Context) (aws.Credentials, error) {
	credentials, err := m.CredentialsProvider.Retrieve(ctx)
	if err != nil {
		return credentials, credentialsError{err}
	}
	return credentials, nil
}
