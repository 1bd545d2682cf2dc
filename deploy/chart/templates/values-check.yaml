{{- /*
Fills in blank values, and fails naming each value that values.yaml lacks or has with another type.
It renders nothing. Helm goes through the templates from z to a, so this one comes first.
*/}}

{{- /* Takes (list PROBLEMS PATH GIVEN DEFAULTS), and adds to the map PROBLEMS. */}}
{{- define "cleat.checkValues" }}
{{- $problems := index . 0 }}{{ $prefix := index . 1 }}{{ $defaults := index . 3 }}
{{- $kubernetesFields := list "affinity" "resources" "securityContext" "containerSecurityContext" "updateStrategy" }}
{{- $given := index . 2 }}
{{- range $key, $default := $defaults }}
  {{- if or (not (hasKey $given $key)) (kindIs "invalid" (get $given $key)) }}
    {{- /* Helm drops a value that is left blank. A list or a Kubernetes field is then empty, and any other has its default. */}}
    {{- if kindIs "slice" $default }}{{ $default = list }}{{ else if has $key $kubernetesFields }}{{ $default = dict }}{{ end }}
    {{- $_ := set $given $key $default }}
  {{- end }}
{{- end }}
{{- range $key, $value := $given }}
  {{- $path := print $prefix $key }}
  {{- $default := get $defaults $key }}
  {{- if not (hasKey $defaults $key) }}
    {{- if not (include "cleat.asksNothing" (list $path $value)) }}
      {{- $_ := set $problems $path (include "cleat.whyNot" (list $path $key (keys $defaults | sortAlpha))) }}
    {{- end }}
  {{- else if kindIs "bool" $default }}
    {{- if not (kindIs "bool" $value) }}{{ $_ := set $problems $path "must be true or false, without quotes" }}{{ end }}
  {{- else if kindIs "float64" $default }}
    {{- if not (regexMatch "^-?[0-9]+$" (toString $value)) }}{{ $_ := set $problems $path "must be a whole number" }}{{ end }}
  {{- else if kindIs "string" $default }}
    {{- if kindIs "string" $value }}{{ $_ := set $given $key (trim $value) }}{{ end }}
    {{- if not (and (kindIs "bool" $value) (has $default (list "off" "report" "act"))) }}{{ include "cleat.checkText" (list $problems $path $value) }}{{ end }}
  {{- else if ne (kindOf $value) (kindOf $default) }}
    {{- $_ := set $problems $path (ternary "must be a map" "must be a list" (kindIs "map" $default)) }}
  {{- else if eq $key "extraVolumeTags" }}
    {{- range $tag, $text := $value }}{{ include "cleat.checkText" (list $problems (print $path "." $tag) $text) }}{{ end }}
  {{- else if eq $key "otelTracing" }}
    {{- include "cleat.checkValues" (list $problems (print $path ".") (deepCopy $value) (dict "otelServiceName" "" "otelExporterEndpoint" "")) }}
  {{- else if and (kindIs "map" $default) $default (not (has $key $kubernetesFields)) }}
    {{- include "cleat.checkValues" (list $problems (print $path ".") $value $default) }}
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

{{- /* A feature of aws-ebs-csi-driver that Cleat lacks may be switched off. Helm itself adds global to a subchart's values. */}}
{{- define "cleat.asksNothing" }}
{{- $path := first . }}{{ $value := last . }}
{{- $off := or (not $value) (eq (toJson $value) `{"enabled":false}`) }}
{{- $lacking := list "fips" "fullnameOverride" "helmTester" "additionalDaemonSets" "nodeComponentOnly" "debugLogs" "node.enableWindows"
  "node.windowsHostProcess" "node.namespaceOverride" "controller.httpEndpoint" "controller.volumeModificationFeature" "sidecars.metadataLabeler" }}
{{- if or (eq $path "global") (and $off (has $path $lacking)) (and $value (eq $path "node.enableLinux")) }}true{{ end }}
{{- end }}

{{- define "cleat.whyNot" }}
{{- $reasons := dict
  "sidecars.livenessProbe" "the plugins serve their own health checks, so remove it"
  "sidecars.nodeDriverRegistrar" "the node plugin registers itself, so remove it"
  "sidecars.volumemodifier" "use a VolumeAttributesClass"
  "controller.volumeModificationFeature" "use a VolumeAttributesClass"
  "controller.httpEndpoint" "metrics are always served on port 3301"
  "debugLogs" "set controller.logLevel and node.logLevel to 4"
  "fips" "set AWS_USE_FIPS_ENDPOINT in controller.env for EC2's FIPS endpoints"
  "node.enableWindows" "Cleat has no plugin for Windows nodes" }}
{{- $reason := get $reasons (first .) }}
{{- range last . }}
  {{- if eq (lower .) (index $ 1 | trim | lower) }}{{ $reason = print "did you mean " . "?" }}{{ end }}
{{- end }}
{{- print "is not supported" (and $reason (print ": " $reason)) }}
{{- end }}

{{- $problems := dict }}
{{- $defaults := .Files.Get "known-values.yaml" | fromYaml }}
{{- include "cleat.checkValues" (list $problems "" .Values (deepCopy $defaults)) }}
{{- $_ := set .Values "driverName" (.Values.driverName | toString | lower | default $defaults.driverName) }}
{{- if and (not $problems) (include "cleat.isTrial" .) }}{{ include "cleat.confineTrial" (list . $problems $defaults) }}{{ end }}
{{- if hasSuffix "aws-ebs-csi-driver" (toString .Values.image.repository) }}
  {{- $_ := set $problems "image.repository" "names the image of aws-ebs-csi-driver: name Cleat's, and check image.tag" }}
{{- end }}
{{- if and (ge (int .Values.node.volumeAttachLimit) 0) (ge (int .Values.node.reservedVolumeAttachments) 0) }}
  {{- $_ := set $problems "node.volumeAttachLimit" "cannot be combined with node.reservedVolumeAttachments" }}
{{- end }}
{{- if $problems }}
  {{- $lines := list }}
  {{- range $path, $why := $problems }}{{ $lines = append $lines (print "  " $path " " $why) }}{{ end }}
  {{- fail (print "Cleat's chart cannot use these values; `helm show values` lists those that it can.\n" (join "\n" $lines)) }}
{{- end }}
