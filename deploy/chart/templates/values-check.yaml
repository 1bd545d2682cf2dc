{{- /*
Fills in blank values, and fails naming each value that values.yaml lacks or has with another type.
It renders nothing. Helm goes through the templates from z to a, so this one comes first.
*/}}

{{- /* Takes (list FINDINGS PATH GIVEN DEFAULTS). FINDINGS has the maps problems and notes, each by a value's path. */}}
{{- define "cleat.checkValues" }}
{{- $findings := index . 0 }}{{ $problems := $findings.problems }}{{ $prefix := index . 1 }}{{ $defaults := index . 3 }}
{{- $kubernetesFields := list "affinity" "resources" "securityContext" "containerSecurityContext" "updateStrategy" }}
{{- $given := index . 2 }}
{{- /* The first release had these only as switches, and took any false or true value for one. */}}
{{- $switches := list "debugLogs" "nodeComponentOnly" "additionalDaemonSets" "controller.httpEndpoint" "node.namespaceOverride" }}
{{- range $key, $default := $defaults }}
  {{- $path := print $prefix $key }}{{ $value := get $given $key }}
  {{- $off := and (has $path $switches) (or (not $value) (eq (toJson $value) `{"enabled":false}`)) }}
  {{- $on := and (eq $path "node.enableLinux") (has (toString $value | lower) (list "true" "yes" "1")) }}
  {{- if or (not (hasKey $given $key)) (kindIs "invalid" $value) $off $on }}
    {{- /* Helm drops a value that is left blank. A list or a Kubernetes field is then empty, and any other has its default. */}}
    {{- if kindIs "slice" $default }}{{ $default = list }}{{ else if has $key $kubernetesFields }}{{ $default = dict }}{{ end }}
    {{- $_ := set $given $key (deepCopy $default) }}
  {{- end }}
{{- end }}
{{- range $key, $value := $given }}
  {{- $path := print $prefix $key }}
  {{- $default := get $defaults $key }}
  {{- if not (hasKey $defaults $key) }}
    {{- include "cleat.checkUnknown" (list $findings $path $value $key (keys $defaults | sortAlpha)) }}
    {{- if ne $path "global" }}{{ $_ := unset $given $key }}{{ end }}
  {{- else if kindIs "bool" $default }}
    {{- if not (kindIs "bool" $value) }}{{ $_ := set $problems $path "must be true or false, without quotes" }}{{ end }}
  {{- else if kindIs "float64" $default }}
    {{- /* Helm and YAML would both take "010" for octal. */}}
    {{- if not (regexMatch "^-?[0-9]+$" (toString $value | trim)) }}{{ $_ := set $problems $path "must be a whole number" }}
    {{- else if kindIs "string" $value }}{{ $_ := set $given $key (trim $value | atoi) }}{{ end }}
  {{- else if has $key (list "maxUnavailable" "minAvailable") }}
    {{- $_ := set $given $key (toString $value | nospace) }}
    {{- if not (regexMatch "^((0|[1-9][0-9]*)%?)?$" (get $given $key)) }}{{ $_ := set $problems $path "must be a whole number or a percentage" }}{{ end }}
  {{- else if has $key (list "deletionHold" "lostZoneTimeout" "trimInterval" "volumeHealthInterval") }}
    {{- $_ := set $given $key (include "cleat.duration" (list $problems $path $value (ternary "dhms" "hms" (eq $key "deletionHold")))) }}
  {{- else if kindIs "string" $default }}
    {{- if kindIs "string" $value }}{{ $_ := set $given $key (trim $value) }}{{ end }}
    {{- if not (and (kindIs "bool" $value) (has $default (list "off" "report" "act"))) }}{{ include "cleat.checkText" (list $problems $path $value) }}{{ end }}
  {{- else if ne (kindOf $value) (kindOf $default) }}
    {{- $_ := set $problems $path (ternary "must be a map" "must be a list" (kindIs "map" $default)) }}
  {{- else if eq $key "additionalArgs" }}
    {{- /* aws-ebs-csi-driver's chart has YAML read each a second time, so people put further quotes around some. */}}
    {{- $args := list }}
    {{- range $value }}
      {{- include "cleat.checkText" (list $problems $path (ternary "" . (kindIs "float64" .))) }}
      {{- $arg := toString . | trim }}
      {{- $args = append $args (ternary (get (print "arg: " $arg | fromYaml) "arg" | default $arg) $arg (regexMatch `^(".*"|'.*')$` $arg)) }}
    {{- end }}
    {{- $_ := set $given $key $args }}
  {{- else if eq $key "extraVolumeTags" }}
    {{- range $tag, $text := $value }}{{ include "cleat.checkText" (list $problems (print $path "." $tag) $text) }}{{ end }}
  {{- else if eq $key "otelTracing" }}
    {{- include "cleat.checkValues" (list $findings (print $path ".") (deepCopy $value) (dict "otelServiceName" "" "otelExporterEndpoint" "")) }}
  {{- else if and (kindIs "map" $default) $default (not (has $key $kubernetesFields)) }}
    {{- include "cleat.checkValues" (list $findings (print $path ".") $value $default) }}
  {{- end }}
{{- end }}
{{- end }}

{{- /* Takes (list PROBLEMS PATH VALUE). YAML has already made 1.10 into 1.1, 012 into 10 and yes into true. Only --set gives an int64. */}}
{{- define "cleat.checkText" }}
{{- $value := last . }}
{{- if has (kindOf $value) (list "map" "slice") }}
  {{- $_ := set (first .) (index . 1) "must be a single value" }}
{{- else if not (has (kindOf $value) (list "string" "int64")) }}
  {{- $_ := set (first .) (index . 1) (print "is text, but was read as " (toJson $value) ": put it in quotes, or use --set-string") }}
{{- end }}
{{- end }}

{{- /* Takes (list PROBLEMS PATH VALUE UNITS), and gives the duration as a flag takes it. A capital M may mean months. */}}
{{- define "cleat.duration" }}
{{- $typed := index . 2 | toString | nospace }}
{{- if or (contains "M" $typed) (not (regexMatch (printf `^(0|([0-9]+(\.[0-9]+)?[%s])*)$` (last .)) (lower $typed))) }}
  {{- $_ := set (first .) (index . 1) (printf "must be 0 or a duration such as 36h, in the units %s" (last . | splitList "" | join ", ")) }}
{{- end }}
{{- lower $typed }}
{{- end }}

{{- /* Takes (list FINDINGS). Each step may take the values of the steps before it for sound. */}}
{{- define "cleat.stopOnProblems" }}
{{- with (first .).problems }}
  {{- $lines := list }}
  {{- range $path, $why := . }}{{ $lines = append $lines (print "  " $path " " $why) }}{{ end }}
  {{- fail (print "Cleat's chart cannot use these values; `helm show values` lists those that it can.\n" (join "\n" $lines)) }}
{{- end }}
{{- end }}

{{- $defaults := .Files.Get "known-values.yaml" | fromYaml }}
{{- $findings := dict "problems" (dict) "notes" (dict) "defaults" $defaults }}
{{- $problems := $findings.problems }}
{{- if kindIs "invalid" .Values.awsAccessSecret }}
  {{- $_ := set $findings.notes "awsAccessSecret" `is blank, so the Secret aws-secret is used if it exists. For none, as in aws-ebs-csi-driver's chart, set its name to ""` }}
{{- end }}
{{- $windows := ne (toString (ternary .Values.node (dict) (kindIs "map" .Values.node)).enableWindows) "false" }}
{{- include "cleat.checkValues" (list $findings "" .Values $defaults) }}
{{- include "cleat.stopOnProblems" (list $findings) }}

{{- $_ := set .Values "driverName" (.Values.driverName | toString | lower | default $defaults.driverName) }}
{{- include "cleat.readClasses" (list . $findings) }}
{{- include "cleat.readSchedules" (list . $findings) }}
{{- include "cleat.expandTemplates" (list . $findings) }}
{{- include "cleat.chooseImages" (list . $findings) }}
{{- include "cleat.keepBehaviour" (list . $findings) }}
{{- if include "cleat.isTrial" . }}
  {{- include "cleat.confineTrial" (list . $problems $defaults) }}
{{- else if $windows }}
  {{- include "cleat.checkWindows" (list . $problems) }}
{{- end }}

{{- $nodes := dict "node" .Values.node }}
{{- range $name, $own := .Values.additionalDaemonSets }}
  {{- $path := print "additionalDaemonSets." $name }}
  {{- if not (kindIs "map" ($own | default dict)) }}{{ $_ = set $problems $path "must be a map" }}{{ continue }}{{ end }}
  {{- /* As in aws-ebs-csi-driver's chart, false, 0 and an empty value override nothing. */}}
  {{- $node := merge (deepCopy ($own | default dict)) (deepCopy $.Values.node) }}
  {{- include "cleat.checkValues" (list $findings (print $path ".") $node $defaults.node) }}
  {{- if include "cleat.isTrial" $ }}{{ $_ = mergeOverwrite $node (pick $.Values.node "serviceAccount" "namespaceOverride" "volumeAttachLimit") }}{{ end }}
  {{- if and (eq (int $node.volumeAttachLimit) 0) (ge (int $node.reservedVolumeAttachments) 0) }}{{ $_ = set $node "volumeAttachLimit" -1 }}{{ end }}
  {{- $_ = set $.Values.additionalDaemonSets $name $node }}{{ $_ = set $nodes $path $node }}
{{- end }}
{{- range $path, $node := $nodes }}
  {{- if and (gt (int $node.volumeAttachLimit) 0) (ge (int $node.reservedVolumeAttachments) 0) }}
    {{- $_ = set $problems (print $path ".volumeAttachLimit") (print "cannot be combined with " $path ".reservedVolumeAttachments") }}
  {{- end }}
{{- end }}

{{- $controller := .Values.controller }}
{{- if and (regexMatch "[1-9]" $controller.podDisruptionBudget.maxUnavailable) (regexMatch "[1-9]" $controller.podDisruptionBudget.minAvailable) }}
  {{- $_ = set $problems "controller.podDisruptionBudget.maxUnavailable" "cannot be combined with minAvailable" }}
{{- end }}
{{- if not (regexMatch "^(.*:[1-9][0-9]*)?$" (toString $controller.httpEndpoint)) }}
  {{- $_ = set $problems "controller.httpEndpoint" "must be HOST:PORT or :PORT" }}
{{- end }}
{{- if and (regexMatch "[1-9]" $controller.lostZoneTimeout) (eq (include "cleat.mode" (list "controller.failover" $controller.failover)) "off") }}
  {{- $_ = set $problems "controller.lostZoneTimeout" "needs controller.failover, which is off" }}
{{- end }}
{{- range concat $controller.additionalArgs .Values.node.additionalArgs }}
  {{- if hasPrefix "--driver-name" . }}{{ $_ = set $problems "additionalArgs" "cannot set --driver-name: use the value driverName, which also names the objects" }}{{ end }}
{{- end }}
{{- include "cleat.stopOnProblems" (list $findings) }}
{{- $_ = set .Values "notes" $findings.notes }}
