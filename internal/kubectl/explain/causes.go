package explain

import (
	"cmp"
	"regexp"
	"strings"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/pkg/volume"
)

// These causes come from the state of the objects. No error of the driver names them.
const (
	claimMissing   volume.Reason = "ClaimMissing"
	claimDeleted   volume.Reason = "ClaimDeleted"
	classMissing   volume.Reason = "ClassMissing"
	noVolumeToBind volume.Reason = "NoVolumeToBind"
	volumeMissing  volume.Reason = "VolumeMissing"
	unschedulable  volume.Reason = "Unschedulable"
	nodeDead       volume.Reason = "NodeDead"
	controllerDown volume.Reason = "ControllerDown"
	invalidRequest volume.Reason = "InvalidRequest"
	otherVolume    volume.Reason = "OtherVolume"
	otherFailure   volume.Reason = "Failed"

	claimReplaced   volume.Reason = "ClaimReplaced"
	classInvalid    volume.Reason = "ClassInvalid"
	diskFull        volume.Reason = "DiskFull"
	inodesFull      volume.Reason = "InodesFull"
	figuresDiffer   volume.Reason = "FiguresDiffer"
	nodeNotReady    volume.Reason = "NodeNotReady"
	sandboxFailed   volume.Reason = "SandboxFailed"
	snapshotFailed  volume.Reason = "SnapshotUnusable"
	snapshotIgnored volume.Reason = "SnapshotNotStarted"
)

// advice is a cause in one sentence, and what to do about it. Its {placeholders} are filled in from the volume's state and the error.
type advice struct {
	cause, next, command string
	// endsPod is set if following it ends a pod.
	endsPod bool
}

const doctor = "kubectl cleat doctor"

// causes has an entry for each reason that an error can carry.
var causes = map[volume.Reason]advice{
	volume.Throttled: {
		cause: "EC2 is throttling {call}: the request limit that the whole account shares is used up.",
		next:  "Wait: the call keeps its place in the queue. If this lasts, find the busiest caller in CloudTrail, or ask AWS for a higher limit.",
	},
	volume.StaleReads: {
		cause:   "EC2's reads lag behind its changes by more than --max-read-staleness, so the controller waits until it can trust them.",
		next:    "Wait: the step goes ahead by itself. If this recurs, raise that flag. To see the lag:",
		command: doctor,
	},
	volume.MissingPermission: {
		cause:   "The controller's IAM role is not allowed {action}.",
		next:    "Allow {action} in that role's policy, and check the tags that the policy's conditions require. The call is retried by itself. To try every action:",
		command: doctor,
	},
	volume.BadCredentials: {
		cause: "The controller has no AWS credentials that EC2 accepts.",
		next:  "Fix the Pod Identity association, IRSA annotation or keys of its service account, then restart the controller's pods.",
	},
	volume.KMSKeyUnusable: {
		cause: "EC2 cannot use {key} for this volume.",
		next: "Check that the key exists and is enabled, and that the controller's role has kms:CreateGrant, kms:Decrypt and " +
			"kms:GenerateDataKeyWithoutPlaintext on it. A restore or a clone to another key also needs kms:ReEncrypt* on both keys. The call is retried by itself.",
	},
	volume.QuotaExceeded: {
		cause:   "The account's EBS quota in this region is used up.",
		next:    "Ask for more in the Service Quotas console, or free some. To find volumes that nothing uses:",
		command: "kubectl cleat orphans",
	},
	volume.NoCapacity: {
		cause: "EBS has no room for this type of volume in the zone.",
		next:  "Wait, let the pod run in another zone, or use another volume type.",
	},
	volume.ZoneMismatch: {
		cause: "The volume is in {zone} and cannot leave it, but the pod is meant to run in another zone.",
		next:  "Run the pod in {zone}, with a nodeSelector. To move the data, take a snapshot while no pod writes, and restore it into a new claim.",
	},
	volume.InstanceFull: {
		cause:   "Node {node} has as many volumes as its instance can take.",
		next:    "If this recurs, raise the node plugin's --reserved-volume-attachments. For now, cordon {node} until the pod has started elsewhere, and delete the pod:",
		command: "kubectl delete pod -n {namespace} {pod}",
		endsPod: true,
	},
	volume.AttachedElsewhere: {
		cause: "The volume is attached to {instance}, and can be on only one at a time.",
		next:  "Stop what uses it there, and unmount and detach it if it was attached by hand. Cleat never detaches a volume that it did not attach.",
	},
	volume.AttachStuck: {
		cause:   "EC2 began the attach and never finished it.",
		next:    "Wait: Cleat undoes it and tries another device name. If it recurs, the instance is probably full or impaired: move the pod.",
		endsPod: true,
	},
	volume.DetachBusy: {
		cause: "EC2 cannot finish the detach, because {instance} still uses the device.",
		next:  "Unmount the volume on that instance, or drain its node and stop it. A forced detach can corrupt the filesystem.",
	},
	volume.Initializing: {
		cause: "The volume is still fetching its blocks, and its class holds the attach until it has them all.",
		next:  "Wait. A higher volumeInitializationRate, or fast snapshot restore, speeds up the next one.",
	},
	volume.ModificationWaiting: {
		cause: "EBS is still optimizing the volume after its last modification, and allows no other until that ends.",
		next:  "Wait: the change goes ahead by itself {when}.",
	},
	volume.ModificationsSpent: {
		cause: "The volume has had the four modifications that EBS allows in 24 hours.",
		next:  "Wait: the change goes ahead by itself {when}. If you will need more than you asked for, edit the claim now, so that one modification does it all.",
	},
	volume.InvalidTag: {
		cause: "A tag of the class or of --extra-tags cannot be set.",
		next:  "If the tag that the message names is in --extra-tags, fix that flag. Otherwise: {correction}",
	},
	volume.DeviceNotReady: {
		cause: "EC2 reports the volume ready, but node {node} does not see a working disk of its size.",
		next:  "Wait a minute. If this lasts, check the volume's status in EC2 and the node's dmesg.",
	},
	volume.DiskRefused: {
		cause: "Node {node} will not format or mount the disk, because that could destroy what is on it.",
		next:  "Take a snapshot, then do as the message says. docs/refusals.md shows how to repair a volume from a pod.",
	},
	volume.InvalidMountOption: {
		cause:   "Node {node} does not accept one of the volume's mount options.",
		next:    "Correct mountOptions in the PersistentVolume, and in its StorageClass for new claims, then delete the pod.",
		endsPod: true,
	},
	volume.WaitingForDisk: {
		cause: "Node {node} is formatting or checking this volume, or another that it waits for.",
		next:  "Wait. The message says how far the work is.",
	},
	volume.MemoryLimitTooLow: {
		cause: "Checking or formatting the volume needs more memory than the node plugin on {node} has.",
		next:  "Raise the chart's node.resources.limits.memory.",
	},
	volume.VolumeBusy: {
		cause: "Node {node} cannot let go of the volume, because something there still uses its filesystem.",
		next:  "Stop what the message names. The unmount is retried within two minutes, and the rest follows by itself.",
	},
	volume.DeadMount: {
		cause:   "The mount under the running pod is dead, so its reads and writes fail.",
		next:    "Restart every pod that uses the volume on {node}, so that it is mounted again. Restarting a container is not enough:",
		command: "kubectl delete pod -n {namespace} {pods}",
		endsPod: true,
	},
	reattached: {
		cause:   "The volume was detached and attached again while the pod ran, so the pod's mount may lead nowhere.",
		next:    "Restart every pod that uses the volume on {node}, so that it is mounted again:",
		command: "kubectl delete pod -n {namespace} {pods}",
		endsPod: true,
	},
	failedBack: {
		cause:   "The volume failed over to its other zone and back while the pod ran, so the pod may have met I/O errors.",
		next:    "If its log shows any, restart every pod that uses the volume on {node}:",
		command: "kubectl delete pod -n {namespace} {pods}",
		endsPod: true,
	},
	onStandby: {
		cause:   "The volume has failed over to its other zone while attached to {node}, where I/O may no longer work.",
		next:    "With --drift-repair=act Cleat fails it back while the node is ready. Or restart its pods, and it follows them:",
		command: "kubectl delete pod -n {namespace} {pods}",
		endsPod: true,
	},
	volume.StandbyNotReady: {
		cause: "The pod is in the volume's standby zone, and EC2 refuses to fail over until the standby has every write.",
		next:  "Wait: the failover goes ahead by itself once it has. To start sooner, run the pod in {active}.",
	},
	ioDisabled: {
		cause: "EBS has stopped all I/O, because the volume's data may be inconsistent. Cleat never enables it again by itself.",
		next: "Restarting the pod does not help. Stop the application, so that it does not write to damaged data. Then enable I/O, take a snapshot, " +
			"and check the filesystem as docs/refusals.md shows, or restore a backup:",
		command: "aws ec2 enable-volume-io{regionFlag} --volume-id {volume}",
	},
	usage.Stalled: {
		cause: "Reads and writes wait, and none completes.",
		next: "Wait, or switch the application to a replica; EBS usually recovers by itself. Do not force the pod's deletion or a detach, " +
			"which loses the writes that wait. See the AWS Health Dashboard, and watch it with:",
		command: "kubectl cleat top -n {namespace} pod/{pod}",
	},
	severelyDegraded: {
		cause:   "EC2 reports the volume to be far slower than it should be.",
		next:    "This is EBS's fault, so a larger figure will not help. If it lasts, take a backup and ask AWS. To see the latency:",
		command: "kubectl cleat top -n {namespace} pod/{pod}",
	},
	degraded: {
		cause:   "EC2 reports the volume to be slower than it should be.",
		next:    "EBS usually recovers by itself. To see the latency:",
		command: "kubectl cleat top -n {namespace} pod/{pod}",
	},
	volume.GroupInconsistent: {
		cause: "EC2 cannot take these volumes' snapshots at one moment: {error}",
		next: "If the volumes are on several nodes, delete the group and take one for each pod, as `kubectl cleat backup` does. " +
			"If one was being attached or detached, wait: the group is taken again by itself.",
	},
	persistentVolumeMissing: {
		cause: "The PersistentVolume is gone, and only it names the EBS volume to attach or detach.",
		next:  "Create it again, with the EBS volume's id as its volumeHandle and the reclaim policy Retain. To find the id:", command: "kubectl cleat orphans",
	},
	volume.GrowthImpossible: {
		cause: "The disk has its new size, but the filesystem cannot grow to fill it.",
		next:  "The data is intact at the old size. Do as the message says; docs/refusals.md has the details.",
	},
	volumeMissing: {
		cause: "The EBS volume {volume} does not exist in the cluster's account and region.",
		next:  "If it was deleted, look in the Recycle Bin, or restore a snapshot into a new claim. If the PersistentVolume was written by hand, check its volumeHandle.",
	},
	volume.NodeNotRegistered: {
		cause:   "The node plugin has not registered with kubelet on {node}.",
		next:    "Get its pod running there; the volume follows by itself. To check every node:",
		command: doctor,
	},
	controllerDown: {
		cause:   "No controller is ready, so nothing creates, attaches, detaches or resizes volumes.",
		next:    "Get a controller running; the volume follows by itself. To check the install:",
		command: doctor,
	},
	volume.AnotherController: {
		cause: "A second controller for {driver} runs in another namespace, and Cleat does nothing while it does.",
		next:  "Scale that one to zero. Uninstalling it would also delete the CSIDriver and the roles that the two share.",
	},
	invalidRequest: {
		cause: "What the claim or its class asks for cannot be done: {error}",
		next:  "{correction}",
	},
	otherFailure: {
		cause: "The last attempt failed: {error}",
		next:  "Fix what the message names; the step is retried by itself.",
	},
}

// untagged is the usual reason why a policy that allows other volumes denies one that was created by hand.
var untagged = advice{
	cause:   "The controller's IAM role is not allowed {action} on this volume, which lacks the tag that the usual policy requires.",
	next:    "Tag the volume, or widen the policy. A policy for one cluster also wants " + keys.TagClusterName + ". Either lets the controller delete the volume too, so check that the reclaim policy is Retain. The call is retried by itself.",
	command: "aws ec2 create-tags{regionFlag} --resources {volume} --tags Key=" + keys.TagManaged + ",Value=true",
}

var (
	iamAction    = regexp.MustCompile(`\b(?:ec2|kms):[A-Z]\w+`)
	ec2Call      = regexp.MustCompile(`\b(?:Create|Copy|Delete|Attach|Detach|Modify|Describe)(?:Volume|Instance|Tag|Snapshot)\w*`)
	instanceID   = regexp.MustCompile(`\bi-[0-9a-f]{8,32}\b`)
	possibleFrom = regexp.MustCompile(`\b(?:at|by|at about) \d{4}-\d\d-\d\dT[\d:.]+Z`)
	endOfClause  = regexp.MustCompile(`(?s)(?:\.\s|;\s|\.$|\n).*`)
)

// blockedBy marks a step as blocked by an error. node is the node that the error is about.
func (vs *volumeState) blockedBy(step Step, e reportedError, node string) Step {
	e.reason = cmp.Or(e.reason, otherFailure)
	if e.Source != "" {
		step.Evidence = &e.Evidence
	}
	if e.reason == volume.AttachedElsewhere && vs.attachmentsKnown && vs.ebs != nil && len(vs.ebs.Attachments) > 0 {
		e.Message = string(vs.ebs.Attachments[0].Instance)
	}
	action, instance := iamAction.FindString(e.Message), instanceID.FindString(e.Message)
	if call := ec2Call.FindString(e.Message); action == "" && call != "" {
		action = "ec2:" + call
	}
	a := causes[e.reason]
	if e.reason == volume.MissingPermission && vs.ebs != nil && vs.ebs.Tags[keys.TagManaged] == "" && strings.Contains(e.Message, string(vs.id)) {
		a = untagged
	}
	if e.reason == volume.ZoneMismatch && vs.pvName() == "" && vs.id == "" {
		a = advice{cause: "The volume cannot be made in the zones on offer: {error}", next: "Do as the message says; the claim is retried by itself."}
	}
	if before, ok := strings.CutSuffix(a.next, "{correction}"); ok {
		a.next = before + vs.correction(step, e.Message)
	}
	words := strings.NewReplacer(
		"{call}", cmp.Or(ec2Call.FindString(e.Message), "the controller's calls"),
		"{action}", cmp.Or(action, "an action that it needs"),
		"{instance}", prefixed("instance ", instance, "another instance"),
		"{when}", cmp.Or(possibleFrom.FindString(e.Message), "once EBS allows it"),
		"{error}", firstClause(e.Message),
		"{key}", prefixed("the KMS key ", vs.kmsKey(), "the KMS key"),
		"{active}", vs.activeZone(),
		"{zone}", cmp.Or(vs.zone(), "one zone"),
		"{volume}", cmp.Or(string(vs.id), "of "+vs.pvName()),
		"{driver}", vs.driver.String(), "{regionFlag}", prefixed(" --region ", vs.region, ""), "{node}", node, "{namespace}", vs.namespace, "{pod}", vs.podName(), "{pods}", strings.Join(vs.usersOn(node), " "),
	)
	return step.blocked(e.reason, advice{words.Replace(a.cause), words.Replace(a.next), words.Replace(a.command), a.endsPod})
}

func (step Step) blocked(reason volume.Reason, a advice) Step {
	step.State, step.Reason, step.Cause, step.Next, step.Command = Blocked, reason, a.cause, a.next, a.command
	step.endsPod = a.endsPod
	return step
}

// warned gives a step a cause that blocks nothing.
func (step Step) warned(reason volume.Reason, a advice) Step {
	return step.blocked(reason, a).asWarning()
}

func (step Step) asWarning() Step {
	step.State, step.Warning = Done, true
	return step
}

var plainWord = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

// shellWords quotes words for a shell, and puts a space before each.
func shellWords(words []string) (text string) {
	for _, word := range words {
		if !plainWord.MatchString(word) {
			word = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
		text += " " + word
	}
	return text
}

func firstClause(message string) string {
	clause := endOfClause.ReplaceAllString(message, "")
	if strings.HasSuffix(clause, "?") {
		return clause
	}
	return clause + "."
}

func prefixed(prefix, value, otherwise string) string {
	if value == "" {
		return otherwise
	}
	return prefix + value
}

func (vs *volumeState) kmsKey() string {
	switch {
	case vs.ebs != nil:
		return vs.ebs.KMSKey
	case vs.class != nil:
		return kubeapi.Parameter(vs.class.Parameters, "kmsKeyId")
	}
	return ""
}

func (vs *volumeState) podName() string {
	if vs.pod == nil {
		return ""
	}
	return vs.pod.Name
}

// usersOn names the pods on a node that need the volume and are not terminating.
func (vs *volumeState) usersOn(node string) (names []string) {
	for _, pod := range vs.users {
		if pod.Spec.NodeName == node && pod.DeletionTimestamp == nil {
			names = append(names, pod.Name)
		}
	}
	if len(names) == 0 && vs.targetNode() == node && vs.pod != nil && vs.pod.DeletionTimestamp == nil && !kube.Finished(vs.pod) {
		return []string{vs.pod.Name}
	}
	return names
}
