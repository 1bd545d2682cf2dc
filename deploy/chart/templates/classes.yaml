{{- /* Takes (list $ ENTRY DEFAULTS). */}}
{{- define "cleat.class" }}
{{- $ := first . }}{{ $entry := deepCopy (index . 1) }}
{{- $_ := set $entry.metadata "labels" (merge (dict) ($entry.metadata.labels | default dict) (include "cleat.labels" $ | fromYaml)) }}
---
{{ merge $entry (last .) | toYaml }}
{{- end }}

{{- /* Takes (list $ FINDINGS). Gives each entry its metadata, and finds the fields that Kubernetes would drop. */}}
{{- define "cleat.readClasses" }}
{{- $ := first . }}{{ $findings := last . }}
{{- $kinds := dict
  "storageClasses" (list "provisioner" "parameters" "reclaimPolicy" "mountOptions" "allowVolumeExpansion" "volumeBindingMode" "allowedTopologies")
  "volumeSnapshotClasses" (list "driver" "parameters" "deletionPolicy") }}
{{- range $list, $fields := $kinds }}
  {{- $known := concat $fields (list "name" "annotations" "labels" "metadata" "apiVersion" "kind") }}
  {{- $entries := list }}
  {{- range $i, $entry := get $.Values $list }}
    {{- $path := printf "%s[%d]" $list $i }}
    {{- if not (kindIs "map" $entry) }}{{ $_ := set $findings.problems $path "must be a map" }}{{ continue }}{{ end }}
    {{- $metadata := merge (dict) (pick $entry "name" "annotations" "labels") ($entry.metadata | default dict) }}
    {{- with $entry.metadata }}{{ if and .name (ne (toString .name) (toString $metadata.name)) }}
      {{- $_ := set $findings.notes (print $path ".metadata.name") (print "has no effect: the class is named " $metadata.name) }}
    {{- end }}{{ end }}
    {{- if $metadata.name }}{{ include "cleat.checkText" (list $findings.problems (print $path ".name") $metadata.name) }}
    {{- else }}{{ $_ := set $findings.problems $path "needs a name" }}{{ end }}
    {{- $class := dict "metadata" (set $metadata "name" (toString $metadata.name | trim)) }}
    {{- range $key, $value := omit $entry "name" "annotations" "labels" "metadata" }}
      {{- if has $key $known }}
        {{- $_ := set $class $key $value }}
      {{- else if include "cleat.didYouMean" (list $key $known) }}
        {{- $_ := set $findings.problems (print $path "." $key) (print "is no field of a class: " (include "cleat.didYouMean" (list $key $known)) " A class that exists was made without it, and must be deleted to get it") }}
      {{- else }}
        {{- /* It stays in a StorageClass, whose kind may have gained the field. */}}
        {{- if eq $list "storageClasses" }}{{ $_ := set $class $key $value }}{{ end }}
        {{- $_ := set $findings.notes (print $path "." $key) "is no field of a class: settings of the volume or snapshot go under parameters" }}
      {{- end }}
    {{- end }}
    {{- $entries = append $entries $class }}
  {{- end }}
  {{- $_ := set $.Values $list $entries }}
{{- end }}
{{- end }}

{{- $classes := .Values.storageClasses }}
{{- $names := list }}{{ range $classes }}{{ $names = append $names .metadata.name }}{{ end }}
{{- if not .Values.nodeComponentOnly }}
{{- if and .Values.gp3StorageClass.enabled (not (has .Values.gp3StorageClass.name $names)) }}
{{- $classes = append $classes (dict "metadata" (pick .Values.gp3StorageClass "name") "allowVolumeExpansion" true "parameters" (dict "type" "gp3" "encrypted" "true")) }}
{{- end }}
{{- if .Values.defaultStorageClass.enabled }}
{{- $metadata := dict "name" "ebs-csi-default-sc" "annotations" (dict "storageclass.kubernetes.io/is-default-class" "true") }}
{{- $classes = append $classes (dict "metadata" $metadata "allowVolumeExpansion" true) }}
{{- end }}
{{- end }}
{{- range $classes }}
{{- include "cleat.class" (list $ . (dict "apiVersion" "storage.k8s.io/v1" "kind" "StorageClass" "provisioner" $.Values.driverName "volumeBindingMode" "WaitForFirstConsumer")) }}
{{- end }}
{{- if include "cleat.hasSnapshots" . }}
{{- range .Values.volumeSnapshotClasses }}
{{- include "cleat.class" (list $ . (dict "apiVersion" "snapshot.storage.k8s.io/v1" "kind" "VolumeSnapshotClass" "driver" $.Values.driverName "deletionPolicy" "Delete")) }}
{{- end }}
{{- end }}
