{{/* A trial is an install under another driver name. These names follow internal/keys/driver.go. */}}
{{- define "cleat.isTrial" -}}
{{ if ne .Values.driverName "ebs.csi.aws.com" }}true{{ end }}
{{- end }}

{{- define "cleat.trialPrefix" -}}
{{ .Values.driverName | splitList "." | first }}
{{- end }}

{{/* An object's name, which in a trial starts with the trial's prefix: (list $ "ebs-csi-node"). */}}
{{- define "cleat.name" -}}
{{- $ := first . }}
{{- if include "cleat.isTrial" $ }}
{{- regexReplaceAll "^(ebs-csi|ebs|cleat)-" (last .) (print (include "cleat.trialPrefix" $) "-") }}
{{- else }}
{{- last . }}
{{- end }}
{{- end }}

{{/* The Leases of the controller and its sidecars, as a CEL list. */}}
{{- define "cleat.leases" -}}
{{- $name := replace "." "-" .Values.driverName }}
{{- $own := ternary "cleat-controller" (print "cleat-controller-" $name) (empty (include "cleat.isTrial" .)) -}}
['{{ $name }}', 'external-resizer-{{ $name }}', 'external-snapshotter-leader-{{ $name }}', 'external-attacher-leader-{{ $name }}', '{{ $own }}']
{{- end }}

{{/*
Takes (list $ PROBLEMS DEFAULTS). Gives a trial its own defaults, and adds to PROBLEMS each value that could reach the other driver.
People start a trial from the values of their present driver, so a name in them may be that driver's.
*/}}
{{- define "cleat.confineTrial" }}
{{- $ := first . }}{{ $problems := index . 1 }}{{ $defaults := last . }}
{{- $values := $.Values }}{{ $prefix := include "cleat.trialPrefix" $ }}
{{- $example := "cleat-trial.ebs.csi.aws.com" }}
{{- if or (gt (len $values.driverName) 63) (not (regexMatch `^[a-z]([-a-z0-9]{0,28}[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)+$` $values.driverName)) }}
  {{- $_ := set $problems "driverName" (print "must be a domain name of at most 63 characters, with at most 30 before the first dot, such as " $example) }}
{{- else if regexMatch "^(cleat|cleat-gp3|ebs|ebs-csi(-.*)?|aws-ebs-csi-driver)$" $prefix }}
  {{- $_ := set $problems "driverName" (print "would give the trial's objects the names of the other driver's: use " $example) }}
{{- end }}
{{- $_ := set $values "nameOverride" $prefix }}
{{- $_ = set $values.defaultStorageClass "enabled" false }}
{{- if eq $values.gp3StorageClass.name $defaults.gp3StorageClass.name }}{{ $_ = set $values.gp3StorageClass "name" $prefix }}{{ end }}
{{- /* The other driver's keys would reach its volumes. */}}
{{- if eq $values.awsAccessSecret.name $defaults.awsAccessSecret.name }}{{ $_ = set $values.awsAccessSecret "name" (print $prefix "-aws-secret") }}{{ end }}
{{- /* That limit is the whole node's, and the other driver reports it already. */}}
{{- $_ = set $values.node "volumeAttachLimit" -1 }}

{{- $controller := $values.controller }}
{{- if eq (include "cleat.mode" (list "controller.failover" $controller.failover)) "act" }}{{ $_ = set $controller "failover" "report" }}{{ end }}
{{- $id := $controller.k8sTagClusterId }}
{{- if not (regexMatch "(^|-)cleat-trial$" $id) }}{{ $_ = set $controller "k8sTagClusterId" (list $id "cleat-trial" | compact | join "-") }}{{ end }}
{{- range $controller.additionalArgs }}
  {{- with regexFind "^--?(k8s-tag-cluster-id|failover)(=|$)" . }}
    {{- $_ = set $problems "controller.additionalArgs" (print "cannot set " (trimSuffix "=" .) " in a trial: use controller.k8sTagClusterId and controller.failover") }}
  {{- end }}
{{- end }}

{{- $names := dict }}
{{- if $values.gp3StorageClass.enabled }}{{ $_ = set $names "gp3StorageClass.name" $values.gp3StorageClass.name }}{{ end }}
{{- range $name := list "controller" "node" }}
  {{- $part := get $values $name }}{{ $usual := get $defaults $name }}
  {{- /* A trial preempts nobody's pods. */}}
  {{- if eq $part.priorityClassName $usual.priorityClassName }}{{ $_ = set $part "priorityClassName" "" }}{{ end }}
  {{- if eq $part.serviceAccount.name $usual.serviceAccount.name }}
    {{- $_ = set $part.serviceAccount "name" (include "cleat.name" (list $ $usual.serviceAccount.name)) }}
  {{- end }}
  {{- $_ = set $names (print $name ".serviceAccount.name") $part.serviceAccount.name }}
{{- end }}
{{- range $list := list "storageClasses" "volumeSnapshotClasses" }}
  {{- range $i, $class := get $values $list }}
    {{- $_ = set $names (printf "%s[%d].name" $list $i) $class.metadata.name }}
    {{- range $key, $value := $class.metadata.annotations }}
      {{- if and (hasSuffix "/is-default-class" $key) (eq (toString $value) "true") }}
        {{- $_ = set $problems (printf "%s[%d].annotations" $list $i) (print "would make a trial's class the default: remove " $key) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $path, $name := $names }}
  {{- if not (hasPrefix (print $prefix "-") (print $name "-")) }}
    {{- $_ = set $problems $path (printf "is %v, which may be the other driver's: in a trial, start it with %s-" $name $prefix) }}
  {{- end }}
{{- end }}
{{- end }}
