{{- /* Takes (list $ ENTRY DEFAULTS). */}}
{{- define "cleat.class" }}
{{- $ := first . }}{{ $entry := index . 1 }}
{{- $metadata := pick $entry "name" "annotations" "labels" }}
{{- $_ := required "each entry of storageClasses and volumeSnapshotClasses needs a name" $entry.name }}
{{- $_ = set $metadata "labels" (merge (dict) ($entry.labels | default dict) (include "cleat.labels" $ | fromYaml)) }}
---
{{ merge (dict "metadata" $metadata) (omit $entry "name" "annotations" "labels") (last .) | toYaml }}
{{- end }}

{{- $classes := .Values.storageClasses }}
{{- if .Values.gp3StorageClass.enabled }}
{{- $classes = append $classes (dict "name" .Values.gp3StorageClass.name "allowVolumeExpansion" true "parameters" (dict "type" "gp3" "encrypted" "true")) }}
{{- end }}
{{- if .Values.defaultStorageClass.enabled }}
{{- $classes = append $classes (dict "name" "ebs-csi-default-sc" "allowVolumeExpansion" true "annotations" (dict "storageclass.kubernetes.io/is-default-class" "true")) }}
{{- end }}
{{- range $classes }}
{{- include "cleat.class" (list $ . (dict "apiVersion" "storage.k8s.io/v1" "kind" "StorageClass" "provisioner" $.Values.driverName "volumeBindingMode" "WaitForFirstConsumer")) }}
{{- end }}
{{- range .Values.volumeSnapshotClasses }}
{{- include "cleat.class" (list $ . (dict "apiVersion" "snapshot.storage.k8s.io/v1" "kind" "VolumeSnapshotClass" "driver" $.Values.driverName "deletionPolicy" "Delete")) }}
{{- end }}
