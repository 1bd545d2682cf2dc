{{- if and .Values.admissionPolicies.enabled (not .Values.nodeComponentOnly) }}
{{- $driver := .Values.driverName }}{{ $trial := include "cleat.isTrial" . }}

{{- include "cleat.policy" (list . "controller" "pods" "" "pods" "UPDATE") }}
    - message: the controller may change nothing on a pod but the annotation ebs.csi.aws.com/resize-requested
      expression: >-
        object.spec == oldObject.spec
        && {{ include "cleat.sameMetadataExcept" (list "annotations") }}
        && {{ include "cleat.sameExcept" (list "metadata.annotations" "ebs.csi.aws.com/resize-requested") }}

{{- $failover := include "cleat.mode" (list "controller.failover" .Values.controller.failover) }}
{{- if include "cleat.removesTaint" . }}
{{- $ours := "(t.key == 'node.kubernetes.io/out-of-service' && t.effect == 'NoSchedule' && t.?value.orValue('').startsWith('cleat-'))" }}
{{- include "cleat.policy" (list . "controller" "nodes" "" "nodes" "UPDATE") }}
    - message: the controller may change nothing on a Node but its own out-of-service taint
      expression: >-
        {{ include "cleat.sameMetadataExcept" list }}
        && {{ include "cleat.sameExcept" (list "spec" "taints") }}
        && object.spec.?taints.orValue([]).filter(t, !{{ $ours }})
        == oldObject.spec.?taints.orValue([]).filter(t, !{{ $ours }})
    {{- if eq $failover "act" }}
    - message: the controller may taint only the Node of an EC2 instance
      expression: >-
        oldObject.spec.?providerID.orValue('').startsWith('aws://')
        || !object.spec.?taints.orValue([]).exists(t, {{ $ours }})
    {{- else }}
    - message: the controller may only remove its taint while failover is report
      expression: object.spec.?taints.orValue([]).all(t, t in oldObject.spec.?taints.orValue([]))
    {{- end }}
{{- end }}

{{- if eq $failover "act" }}
{{- /* A policy sees the pod alone: not whose volume a claim has, nor whether the node is dead. */}}
{{- include "cleat.policy" (list . "controller" "pod-deletions" "" "pods" "DELETE") }}
    - message: the controller may delete only a pod that is on a node and has a claim or an EBS volume
      expression: >-
        oldObject.spec.?nodeName.orValue('') != ''
        && oldObject.spec.?volumes.orValue([]).exists(v, has(v.persistentVolumeClaim) || has(v.ephemeral) || has(v.awsElasticBlockStore))
    - message: the controller may not delete a pod that is exempt from failover
      expression: oldObject.metadata.?annotations[?'ebs.csi.aws.com/failover'].orValue('act').trim().lowerAscii() == 'act'
{{- end }}

{{- include "cleat.policy" (list . "controller" "claims" "" "persistentvolumeclaims" "UPDATE") }}
    {{- if eq (include "cleat.mode" (list "controller.autoGrow" .Values.controller.autoGrow)) "act" }}
    - message: the controller may not change what a claim asks for, except to raise its size
      expression: >-
        {{ include "cleat.sameExcept" (list "spec" "resources") }}
        && {{ include "cleat.sameExcept" (list "spec.resources" "requests") }}
        && !quantity(string(dyn(object).spec.resources.requests.storage)).isLessThan(quantity(string(dyn(oldObject).spec.resources.requests.storage)))
    {{- else }}
    - message: the controller may not change what a claim asks for
      expression: >-
        {{ include "cleat.sameExcept" (list "spec") }}
    {{- end }}

{{- /* Any other PersistentVolume could be a hostPath, and so a way onto a node. */}}
{{- include "cleat.policy" (list . "controller" "volumes" "" "persistentvolumes" "CREATE, UPDATE, DELETE") }}
    - message: the controller may write only PersistentVolumes of {{ if $trial }}{{ $driver }}{{ else }}EBS{{ end }}
      expression: >-
        [dyn(object), dyn(oldObject)].all(pv, pv == null
          || pv.spec.?csi.?driver.orValue('') == '{{ $driver }}'{{ if not $trial }} || has(pv.spec.awsElasticBlockStore){{ end }})

{{- include "cleat.policy" (list . "controller" "attachments" "storage.k8s.io" "volumeattachments, volumeattachments/status" "UPDATE, DELETE") }}
    - message: the controller may write only VolumeAttachments of {{ $driver }}
      expression: oldObject.spec.attacher == '{{ $driver }}'

{{- include "cleat.policy" (list . "controller" "snapshots" "snapshot.storage.k8s.io" "volumesnapshotcontents, volumesnapshotcontents/status" "UPDATE") }}
    - message: the controller may write only VolumeSnapshotContents of {{ $driver }}
      expression: object.spec.driver == '{{ $driver }}' && oldObject.spec.driver == '{{ $driver }}'

{{- include "cleat.policy" (list . "controller" "group-snapshots" "groupsnapshot.storage.k8s.io" "volumegroupsnapshotcontents, volumegroupsnapshotcontents/status" "UPDATE") }}
    - message: the controller may write only VolumeGroupSnapshotContents of {{ $driver }}
      expression: object.spec.driver == '{{ $driver }}' && oldObject.spec.driver == '{{ $driver }}'

{{- if $trial }}
{{- /* A claim on a static PersistentVolume names no provisioner, so its class stands for it. */}}
{{- include "cleat.policy" (list . "controller" "own-claims" "" "persistentvolumeclaims, persistentvolumeclaims/status" "UPDATE") }}
    - message: a trial may change only claims that it provisions, or whose class is named after it
      expression: >-
        ['volume.kubernetes.io/storage-provisioner', 'volume.beta.kubernetes.io/storage-provisioner']
        .exists(key, oldObject.metadata.?annotations[?key].orValue('') == '{{ $driver }}')
        || (oldObject.spec.?storageClassName.orValue('') + '-').startsWith('{{ include "cleat.trialPrefix" . }}-')

{{- /* A VolumeSnapshot does not name its driver. The provisioner marks one while it restores it. */}}
{{- $others := ".metadata.?finalizers.orValue([]).filter(f, f != 'provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection')" }}
{{- include "cleat.policy" (list . "controller" "snapshot-sources" "snapshot.storage.k8s.io" "volumesnapshots" "UPDATE") }}
    - message: a trial may change nothing on a VolumeSnapshot but the provisioner's finalizer
      expression: >-
        object.spec == oldObject.spec
        && {{ include "cleat.sameMetadataExcept" (list "finalizers") }}
        && dyn(object){{ $others }} == dyn(oldObject){{ $others }}
{{- end }}

{{- /* The namespace also holds the Leases of the scheduler and the controller manager. */}}
{{- include "cleat.policy" (list . "controller" "leases" "coordination.k8s.io" "leases" "CREATE, UPDATE") }}
    - message: the controller may write only its own and its sidecars' Leases
      expression: object.metadata.name in {{ include "cleat.leases" . }}

{{- end }}
