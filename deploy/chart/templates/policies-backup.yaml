{{- /* These bind each account whose name starts with cleat-backup-, so also that of examples/backup-schedule.yaml. */}}
{{- if and .Values.admissionPolicies.enabled (or .Values.backupSchedules (not (or .Values.nodeComponentOnly (include "cleat.isTrial" .)))) }}

{{- include "cleat.policy" (list . "backup" "claims" "" "persistentvolumeclaims" "UPDATE") }}
    - message: a scheduled backup may change nothing on a claim but the labels backup.ebs.csi.aws.com/*
      expression: >-
        object.spec == oldObject.spec
        && {{ include "cleat.sameMetadataExcept" (list "labels") }}
        && (object.metadata.?labels.orValue({}).map(k, k) + oldObject.metadata.?labels.orValue({}).map(k, k))
        .all(k, k.startsWith('backup.ebs.csi.aws.com/') || object.metadata.?labels[?k] == oldObject.metadata.?labels[?k])

{{- include "cleat.policy" (list . "backup" "groups" "groupsnapshot.storage.k8s.io" "volumegroupsnapshots" "CREATE, DELETE") }}
    - message: a scheduled backup may make and delete only VolumeGroupSnapshots with the label ebs.csi.aws.com/backup
      expression: >-
        [dyn(object), dyn(oldObject)].all(group, group == null || 'ebs.csi.aws.com/backup' in group.metadata.?labels.orValue({}))

{{- end }}
