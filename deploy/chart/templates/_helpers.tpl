{{/*
Selectors cannot change, so they are those of aws-ebs-csi-driver under the same release name.
Its plain manifests, like Cleat's, are the release "kustomize", which has no instance label.
*/}}
{{- define "cleat.selector" -}}
app.kubernetes.io/name: {{ .Values.nameOverride | default "aws-ebs-csi-driver" | quote }}
{{- if ne .Release.Name "kustomize" }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}
{{- end }}

{{- define "cleat.labels" -}}
{{- $own := include "cleat.selector" . | fromYaml }}
{{- merge $own .Values.customLabels (dict "app.kubernetes.io/part-of" "cleat") | toYaml }}
{{- end }}

{{/* The fields of a map that are set, as YAML. */}}
{{- define "cleat.fields" -}}
{{- $set := dict }}
{{- range $key, $value := . }}
{{- if $value }}{{ $_ := set $set $key $value }}{{ end }}
{{- end }}
{{- if $set }}{{ toYaml $set }}{{ end }}
{{- end }}

{{/* Takes (list $ "controller") or (list $ "node"), as do the next three. */}}
{{- define "cleat.podMetadata" -}}
{{- $ := first . }}{{ $part := get $.Values (last .) }}
{{- $labels := merge (dict "app" (include "cleat.name" (list $ (print "ebs-csi-" (last .))))) (include "cleat.selector" $ | fromYaml) $part.podLabels (include "cleat.labels" $ | fromYaml) }}
{{- $annotations := merge (dict) $part.podAnnotations (dict "kubectl.kubernetes.io/default-container" "ebs-plugin") }}
{{- dict "labels" $labels "annotations" $annotations | toYaml }}
{{- end }}

{{- define "cleat.podSettings" -}}
{{- $ := first . }}{{ $part := get $.Values (last .) }}
{{- $fields := pick $part "priorityClassName" "affinity" "securityContext" "dnsConfig" "initContainers" }}
{{- $secrets := list }}
{{- range $.Values.imagePullSecrets }}{{ $secrets = append $secrets (ternary . (dict "name" .) (kindIs "map" .)) }}{{ end }}
{{- $_ := set $fields "imagePullSecrets" $secrets }}
{{- $_ = set $fields "nodeSelector" (merge (dict "kubernetes.io/os" "linux") $part.nodeSelector) }}
{{- $_ = set $fields "serviceAccountName" $part.serviceAccount.name }}
{{- include "cleat.fields" $fields }}
{{- end }}

{{/* The plugin's container, up to the end of the flags that both plugins take. */}}
{{- define "cleat.plugin" -}}
{{- $ := first . }}{{ $name := last . }}{{ $part := get $.Values $name }}
{{- $healthPort := include "cleat.port" (list $ $name 9808) }}{{ $metricsPort := include "cleat.metricsPort" . -}}
name: ebs-plugin
image: {{ printf "%s:%v" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
ports:
  - { name: healthz, containerPort: {{ $healthPort }}, protocol: TCP }
  - { name: metrics, containerPort: {{ $metricsPort }}, protocol: TCP }
livenessProbe:
  httpGet: { path: /healthz, port: healthz }
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: { path: /readyz, port: healthz }
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 5
terminationMessagePolicy: FallbackToLogsOnError
{{ include "cleat.fields" (dict "resources" $part.resources "securityContext" $part.containerSecurityContext "envFrom" $part.envFrom) }}
command: [/usr/bin/cleat-{{ $name }}]
args:
  - {{ $name }}
  - --health-endpoint=:{{ $healthPort }}
  - --http-endpoint=:{{ $metricsPort }}
  {{- if include "cleat.isTrial" $ }}
  - --driver-name={{ $.Values.driverName }}
  {{- end }}
  - --logging-format={{ $part.loggingFormat }}
  - --v={{ $part.logLevel }}
  {{- if $part.otelTracing }}
  - --enable-otel-tracing
  {{- end }}
{{- end }}

{{- define "cleat.pluginEnv" -}}
{{- $ := first . }}{{ $part := get $.Values (last .) -}}
- { name: CSI_NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
- { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
- { name: POD_NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
{{- with $.Values.proxy.http_proxy }}
- { name: HTTP_PROXY, value: {{ quote . }} }
- { name: HTTPS_PROXY, value: {{ quote . }} }
- { name: NO_PROXY, value: {{ $.Values.proxy.no_proxy | default "" | quote }} }
{{- end }}
{{- with $part.otelTracing.otelServiceName }}
- { name: OTEL_SERVICE_NAME, value: {{ quote . }} }
{{- end }}
{{- with $part.otelTracing.otelExporterEndpoint }}
- { name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }} }
{{- end }}
{{- with $part.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "cleat.metricsPort" -}}
{{ include "cleat.port" (append . (get (dict "controller" 3301 "node" 3302) (last .))) }}
{{- end }}

{{/* Takes (list $ "node" PORT). On the host's network, the other driver may have the usual ports. */}}
{{- define "cleat.port" -}}
{{- $ := first . }}
{{- if and (include "cleat.isTrial" $) (get $.Values (index . 1)).hostNetwork }}{{ add (last .) 10 }}{{ else }}{{ last . }}{{ end }}
{{- end }}

{{/* The mode of an automation: (list "controller.driftRepair" VALUE). YAML reads a bare off as false. */}}
{{- define "cleat.mode" -}}
{{- $mode := last . | toString | trim | lower | replace "false" "off" }}
{{- if not (has $mode (list "off" "report" "act")) }}
{{- fail (printf "%s is %v: use off, report or act" (first .) (last .)) }}
{{- end }}
{{- $mode }}
{{- end }}

{{/* A map as key=value,key=value. */}}
{{- define "cleat.pairs" -}}
{{- $pairs := list }}
{{- range $key, $value := last . }}
{{- $pair := printf "%s=%v" $key $value }}
{{- if contains "," $pair }}{{ fail (printf "%s: %q has a comma, which would start another pair" (first $) $pair) }}{{ end }}
{{- $pairs = append $pairs $pair }}
{{- end }}
{{- join "," $pairs }}
{{- end }}

{{/* A sidecar's container: (list $ "resizer" FLAG...). */}}
{{- define "cleat.sidecar" -}}
{{- $ := first . }}{{ $name := index . 1 }}{{ $sidecar := get $.Values.sidecars $name -}}
name: csi-{{ $name }}
image: {{ printf "%s:%v" $sidecar.image.repository $sidecar.image.tag | quote }}
imagePullPolicy: {{ $sidecar.image.pullPolicy }}
args:
  - --csi-address=/var/lib/csi/sockets/pluginproxy/csi.sock
  - --v={{ $sidecar.logLevel }}
  - --kube-api-qps=20
  - --kube-api-burst=100
  - --leader-election={{ $sidecar.leaderElection.enabled }}
  {{- range $key, $value := omit $sidecar.leaderElection "enabled" }}
  {{- with $value }}
  - --leader-election-{{ kebabcase $key }}={{ . }}
  {{- end }}
  {{- end }}
  {{- concat (slice . 2) $sidecar.additionalArgs | toYaml | nindent 2 }}
volumeMounts:
  - { name: socket-dir, mountPath: /var/lib/csi/sockets/pluginproxy/ }
terminationMessagePolicy: FallbackToLogsOnError
{{ include "cleat.fields" (dict
  "env" $sidecar.env
  "resources" ($sidecar.resources | default $.Values.controller.resources)
  "securityContext" (mergeOverwrite (deepCopy $.Values.controller.containerSecurityContext) $sidecar.securityContext)) }}
{{- end }}

{{/* Helm merges the default rollingUpdate into any other strategy, where the API server refuses it. */}}
{{- define "cleat.strategy" -}}
{{ ternary . (omit . "rollingUpdate") (eq (get . "type") "RollingUpdate") | toYaml }}
{{- end }}
