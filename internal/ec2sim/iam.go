package ec2sim

import (
	"cmp"
	"strings"
)

const getCallerIdentity = "GetCallerIdentity"

// access is one question to IAM. A call is allowed if all of its accesses are.
type access struct {
	action, resource string
	context          map[string][]string // Keys are in lower case, because IAM ignores their case.
	missing          bool
}

func (s *Sim) caller(r *request) Caller {
	if caller, ok := s.settings.Callers[r.accessKey]; ok {
		return caller
	}
	return s.settings.Callers["*"]
}

func callerARN(r *request) string {
	return "arn:aws:sts::" + Account + ":assumed-role/ebs-csi/" + r.accessKey
}

func writeIdentity(r *request) {
	r.out.element("GetCallerIdentityResult", func() {
		r.out.text("Arn", callerARN(r))
		r.out.text("UserId", "AROASIMULATED:"+r.accessKey)
		r.out.text("Account", Account)
	})
}

// authenticate goes by the access key id alone. It does not check signatures.
func (s *Sim) authenticate(r *request) *Error {
	caller, sts := s.caller(r), r.action == getCallerIdentity
	unknown := caller.Unknown || r.accessKey == ""
	switch {
	case unknown && sts:
		return refuse("InvalidClientTokenId", "The security token included in the request is invalid.")
	case unknown:
		return refuse("AuthFailure", "AWS was not able to validate the provided access credentials")
	case caller.Expired && sts:
		return refuse("ExpiredToken", "The security token included in the request is expired")
	case caller.Expired:
		return refuse("RequestExpired", "Request has expired.")
	}
	return nil
}

// policy is nil if the caller may do anything, as [Sim.Do] may.
func (s *Sim) policy(r *request) *Policy {
	if r.accessKey == "" {
		return nil
	}
	return cmp.Or(s.caller(r).Policy, s.settings.Policy)
}

// mayReEncrypt reports whether the caller may move data from one KMS key to another. The default key's own policy
// allows that to everyone in the account.
func (s *Sim) mayReEncrypt(r *request, fromARN, toARN string) bool {
	policy := s.policy(r)
	if policy == nil || fromARN == toARN {
		return true
	}
	for action, key := range map[string]string{"kms:ReEncryptFrom": fromARN, "kms:ReEncryptTo": toARN} {
		a := s.newAccess(action, key)
		a.context["kms:viaservice"] = one("ec2." + s.config.Region + ".amazonaws.com")
		if allowed, denied := policy.evaluate(a); denied || !allowed && key != s.keyARN(DefaultKMSKey) {
			return false
		}
	}
	return true
}

func (s *Sim) authorize(r *request) *Error {
	policy := s.policy(r)
	if policy == nil {
		return nil
	}
	for _, a := range s.accesses(r) {
		allowed, denied := policy.evaluate(a)
		if allowed && !denied {
			continue
		}
		on, why := " on resource: "+a.resource, "because no identity-based policy allows the "+a.action+" action"
		if a.resource == "*" {
			on = ""
		}
		if denied {
			why = "with an explicit deny in an identity-based policy"
		}
		message := "You are not authorized to perform this operation. User: " + callerARN(r) + " is not authorized to perform: " + a.action + on + " " + why
		if on != "" {
			message += ". Encoded authorization failure message: c2ltdWxhdGVk"
		}
		return refuse("UnauthorizedOperation", "%s", message)
	}
	return nil
}

var createdResource = map[string]string{"CreateVolume": "vol-", "CopyVolumes": "vol-", "CreateSnapshot": "snap-", "CreateSnapshots": "snap-"}

func (s *Sim) accesses(r *request) []access {
	action := "ec2:" + r.action
	if isRead(r.action) {
		return []access{s.newAccess(action, "*")}
	}
	var accesses []access
	tags := r.tags()
	if prefix, creates := createdResource[r.action]; creates {
		accesses = append(accesses, s.newAccess(action, s.resourceARN(prefix, "*")).withRequestTags(tags))
		if len(tags) > 0 {
			tagging := s.newAccess("ec2:CreateTags", s.resourceARN(prefix, "*")).withRequestTags(tags)
			tagging.context["ec2:createaction"] = one(r.action)
			accesses = append(accesses, tagging)
		}
		tags = nil // They are the new resource's, and say nothing about its source.
	}
	for _, id := range append(r.resources(), s.selectedByInstance(r)...) {
		a := s.newAccess(action, s.resourceARN(id, id)).withRequestTags(tags)
		resourceTags, exists := s.tagsOf(id)
		a.missing = !exists
		for key, value := range resourceTags {
			a.context["aws:resourcetag/"+strings.ToLower(key)] = one(value)
			a.context["ec2:resourcetag/"+strings.ToLower(key)] = one(value)
		}
		accesses = append(accesses, a)
	}
	return accesses
}

// selectedByInstance returns the volumes that a call needs permission for although it does not name them.
func (s *Sim) selectedByInstance(r *request) (ids []string) {
	var volumes []Volume
	switch {
	case r.action == "FailoverVolumes":
		volumes = s.activeMultiAZVolumes(s.instance(r.get("InstanceId")))
	case r.action != "CreateSnapshots":
	case s.settings.Quirks.AuthorizesExcluded:
		for _, a := range s.instance(r.get(groupInstance)).Attachments {
			ids = append(ids, a.VolumeID)
		}
	default:
		volumes = s.groupMembers(r)
	}
	for _, v := range volumes {
		ids = append(ids, v.ID)
	}
	return ids
}

func (s *Sim) newAccess(action, resource string) access {
	region := one(s.config.Region)
	return access{action: action, resource: resource, context: map[string][]string{"aws:requestedregion": region, "ec2:region": region}}
}

func (a access) withRequestTags(tags []tag) access {
	for _, t := range tags {
		a.context["aws:requesttag/"+strings.ToLower(t.key)] = one(t.value)
		a.context["aws:tagkeys"] = append(a.context["aws:tagkeys"], t.key)
	}
	return a
}

// resourceARN names a resource of the kind that an id with this prefix has.
func (s *Sim) resourceARN(prefix, name string) string {
	switch {
	case strings.HasPrefix(prefix, "snap-"):
		return s.arn("ec2", "", "snapshot/"+name)
	case strings.HasPrefix(prefix, "i-"):
		return s.arn("ec2", Account, "instance/"+name)
	default:
		return s.arn("ec2", Account, "volume/"+name)
	}
}
