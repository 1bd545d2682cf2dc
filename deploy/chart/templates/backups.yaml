{{- /* Takes (list $ FINDINGS). Each field that becomes an argument is held to its form, since kubelet would expand $(NAME) in it. */}}
{{- define "cleat.readSchedules" }}
{{- $ := first . }}{{ $findings := last . }}{{ $problems := $findings.problems }}
{{- $label := "[a-z0-9]([-a-z0-9]*[a-z0-9])?" }}{{ $object := "[a-z0-9]([-.a-z0-9]*[a-z0-9])?" }}
{{- $forms := dict
  "name" (list $label "a name of lower-case letters, digits and dashes")
  "namespace" (list $label "the namespace of the claims")
  "target" (list (print "(sts|pod|pvc)/" $object) "sts/NAME, pod/NAME or pvc/NAME")
  "schedule" (list `@[a-z]+( \S+)?|\S+(\s+\S+){4}` `a cron schedule in quotes, such as "17 * * * *"`)
  "keep" (list "[1-9][0-9]*|[1-9][0-9]*d([0-9]+h)?|(0d)?[1-9][0-9]*h" "a count such as 48, or an age in hours or days such as 36h or 30d")
  "class" (list (printf "(%s)?" $object) "the name of a VolumeGroupSnapshotClass") }}
{{- $kinds := dict "statefulset" "sts" "statefulsets" "sts" "po" "pod" "pods" "pod" "persistentvolumeclaim" "pvc" "persistentvolumeclaims" "pvc" }}
{{- $seen := dict }}
{{- range $i, $entry := $.Values.backupSchedules }}
  {{- $path := printf "backupSchedules[%d]" $i }}
  {{- if not (kindIs "map" $entry) }}{{ $_ := set $problems $path "must be a map" }}{{ continue }}{{ end }}
  {{- if kindIs "float64" $entry.keep }}{{ $_ := set $entry "keep" (toString $entry.keep) }}{{ end }}
  {{- include "cleat.checkValues" (list $findings (print $path ".") $entry
    (dict "name" "" "namespace" "" "target" "" "schedule" "" "keep" "" "class" "" "timeout" "" "timeZone" "" "suspend" false)) }}
  {{- $target := toString $entry.target | nospace | splitn "/" 2 }}
  {{- $_ := set $entry "target" (printf "%s/%s" (get $kinds (lower $target._0) | default (lower $target._0)) ($target._1 | default "")) }}
  {{- $_ = set $entry "timeout" (include "cleat.duration" (list $problems (print $path ".timeout") $entry.timeout "hms")) }}
  {{- range $key, $form := $forms }}
    {{- if not (regexMatch (printf "^(%s)$" (first $form)) (get $entry $key | toString)) }}{{ $_ = set $problems (print $path "." $key) (print "must be " (last $form)) }}{{ end }}
  {{- end }}
  {{- $name := include "cleat.name" (list $ (print "cleat-backup-" $entry.name)) }}
  {{- if gt (len $name) 52 }}{{ $_ = set $problems (print $path ".name") (printf "is too long: a CronJob's name has at most 52 characters, and %s has %d" $name (len $name)) }}{{ end }}
  {{- $id := print $entry.namespace "/" $name }}
  {{- with get $seen $id }}{{ $_ = set $problems (print $path ".name") (print "is also that of " .) }}{{ end }}
  {{- $_ = set $seen $id $path }}
{{- end }}
{{- end }}

{{- range .Values.backupSchedules }}
{{- $name := include "cleat.name" (list $ (print "cleat-backup-" .name)) }}
{{- $namespace := toString .namespace }}
{{- $labels := merge (dict "app" "cleat-backup") (include "cleat.labels" $ | fromYaml) }}
{{- $metadata := dict "name" $name "namespace" $namespace "labels" $labels | toYaml | nindent 2 }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata }}
rules:
  {{- if hasPrefix "sts/" .target }}
  - { apiGroups: [apps], resources: [statefulsets], resourceNames: [{{ base .target | quote }}], verbs: [get] }
  {{- else if hasPrefix "pod/" .target }}
  - { apiGroups: [""], resources: [pods], resourceNames: [{{ base .target | quote }}], verbs: [get] }
  {{- end }}
  - { apiGroups: [""], resources: [persistentvolumeclaims], verbs: [list, patch] }
  - { apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshots], verbs: [list, create, delete] }
  - { apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [list] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }} }
subjects:
  - { kind: ServiceAccount, name: {{ $name }} }
---
apiVersion: batch/v1
kind: CronJob
metadata: {{- $metadata }}
spec:
  schedule: {{ quote .schedule }}
  {{- with .timeZone }}
  timeZone: {{ quote . }}
  {{- end }}
  {{- if .suspend }}
  suspend: true
  {{- end }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      {{- /* Each run takes a new backup. */}}
      backoffLimit: 1
      template:
        metadata:
          labels: { app: cleat-backup }
        spec:
          serviceAccountName: {{ $name }}
          restartPolicy: Never
          nodeSelector: { kubernetes.io/os: linux }
          {{- include "cleat.pullSecrets" $ | nindent 10 }}
          containers:
            - name: backup
              {{- include "cleat.image" (list $ $.Values.image) | nindent 14 }}
              command: [/usr/local/bin/kubectl-cleat]
              args:
                - backup
                - {{ quote .target }}
                - --keep={{ .keep }}
                - --series={{ .name }}
                {{- with .class }}
                - --class={{ . }}
                {{- end }}
                {{- with .timeout }}
                - --timeout={{ . }}
                {{- end }}
              terminationMessagePolicy: FallbackToLogsOnError
              resources:
                requests: { cpu: 10m, memory: 40Mi }
                limits: { memory: 256Mi }
              securityContext:
                runAsNonRoot: true
                runAsUser: 1000
                allowPrivilegeEscalation: false
                capabilities: { drop: [ALL] }
                readOnlyRootFilesystem: true
                seccompProfile: { type: RuntimeDefault }
{{- end }}
