package cloud

import (
	"context"
	"errors"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/pkg/cloud/internal/operation"
	"github.com/cleat/cleat/pkg/volume"
)

var errPrerequisiteWithdrawn = errors.New("the prerequisite was withdrawn while the request waited its turn")

// send makes one modification of all that is wanted. It never repeats a request that got no answer.
func (m *modifier) send(ctx context.Context) (modifyState, error) {
	coalesced, err := m.request(ctx, true)
	if coalesced && wasRefused(err) && !mustWait(err) {
		// The fault may lie with one of the other changes.
		_, err = m.request(ctx, false)
	}
	switch {
	case err == nil && m.trimmedAtOnce:
		return finished, nil
	case err == nil:
		m.expected = m.expect(&m.modifying, modifyVolume)
		return awaitingEffect, nil
	case errors.Is(err, errPrerequisiteWithdrawn):
		return readingVolume, nil
	case isTransient(err):
		return readingVolume, backOff(ctx, time.Second, err)
	case wasRefused(err) && volume.KindOf(err) != volume.NotFound && volume.ReasonOf(err) != volume.BadCredentials:
		m.refusal = err
		return checkingRecord, nil
	}
	return finished, err
}

// request sends the change, and with coalesce all others that fit with it. It reports whether there were any.
func (m *modifier) request(ctx context.Context, coalesce bool) (coalesced bool, err error) {
	operation.WaitingFor(ctx, "waiting for EC2 to accept modifying %s", m.id)
	// The claim is read when the request's turn is near, so that nothing is missed and nothing has been withdrawn.
	var wanted volume.Change
	var pending []*pendingChange
	prepare := func(ctx context.Context) (err error) {
		if wanted, err = m.alsoWanted(ctx); err == nil && m.prerequisite != nil && wanted != *m.prerequisite {
			return errPrerequisiteWithdrawn
		}
		if err == nil && coalesce {
			pending = m.pendingChanges.stillWanted(ctx, m.id, operation.Of(ctx))
		}
		return err
	}
	err = m.Cloud.send(ctx, modifyVolume, m.pacer.Ticket(modifyVolume.Action), prepare, func(ctx context.Context) error {
		whole, others := m.change, []*operation.Operation(nil)
		if coalesce {
			whole, others = m.pendingChanges.merge(m.volume, m.change, wanted, pending)
		}
		coalesced = whole != m.change
		err := m.sendOnce(ctx, whole.Request(m.volume), whole.TrimOnAttach())
		if err != nil && !mayHaveApplied(classify(modifyVolume, err)) {
			for _, op := range others {
				op.Refused()
			}
		}
		return err
	})
	return coalesced, err
}

func (m *modifier) sendOnce(ctx context.Context, s volume.Settings, trim volume.Trim) error {
	u := &unansweredModification{request: s, notBefore: m.clock.now(), sent: time.Now()}
	out, err := m.ec2.ModifyVolume(ctx, &ec2.ModifyVolumeInput{
		VolumeId: new(string(m.id)), VolumeType: types.VolumeType(s.Type),
		Size: optional(s.SizeGiB), Iops: optional(s.IOPS), Throughput: optional(s.Throughput), TrimOnAttach: types.TrimOnAttach(trim),
	})
	if err == nil && out.VolumeModification == nil {
		err = errors.New("the reply names no modification")
	}
	if err == nil {
		record := toModification(*out.VolumeModification)
		if m.trimmedAtOnce = s == (volume.Settings{}) && record.completed(); m.trimmedAtOnce {
			m.modificationLog.trimmedAtOnce(m.id)
		} else {
			m.modificationLog.accepted(m.id, s, trim, record)
		}
	} else if mayHaveApplied(classify(modifyVolume, err)) {
		u.inFlightUntil = time.Now().Add(m.inFlight.window)
		m.modificationLog.unanswered(m.id, u)
	}
	return err
}
