{{/*
Selectors cannot change, so they are those of aws-ebs-csi-driver under the same release name.
Its plain manifests, like Cleat's, are the release "kustomize", which has no instance label.
*/}}
{{- define "cleat.selector" -}}
app.kubernetes.io/name: {{ .Values.nameOverride | default "aws-ebs-csi-driver" | toString | trunc 63 | trimSuffix "-" | quote }}
{{- if ne .Release.Name "kustomize" }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}
{{- end }}

{{- define "cleat.labels" -}}
{{- $own := include "cleat.selector" . | fromYaml }}
{{- $usual := dict "app.kubernetes.io/part-of" "cleat" }}
{{- if include "cleat.isTrial" . }}
{{- /* So that deleting by this label reaches one install. */}}
{{- $usual = dict "app.kubernetes.io/part-of" (include "cleat.trialPrefix" .) }}
{{- else if ne .Release.Name "kustomize" }}
{{- /* Network policies and monitors may select the pods of aws-ebs-csi-driver's chart by it. */}}
{{- $_ := set $usual "app.kubernetes.io/component" "csi-driver" }}
{{- end }}
{{- merge $own .Values.customLabels $usual | toYaml }}
{{- end }}

{{- define "cleat.hasSnapshots" -}}
{{ if or .Values.sidecars.snapshotter.forceEnable (.Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1") }}true{{ end }}
{{- end }}

{{/* The plugins and the sidecars that run, with spaces between. */}}
{{- define "cleat.plugins" -}}
{{ if not .Values.nodeComponentOnly }}controller {{ end }}node
{{- end }}

{{- define "cleat.sidecars" -}}
provisioner resizer{{ if include "cleat.hasSnapshots" . }} snapshotter{{ end }}{{ if .Values.sidecars.attacher.enabled }} attacher{{ end }}
{{- end }}

{{/* A container's image and pull policy: (list $ IMAGE). */}}
{{- define "cleat.image" -}}
{{- $ := first . }}{{ $image := last . -}}
image: {{ printf "%v%v:%v" $.Values.image.containerRegistry $image.repository ($image.tag | default $.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy | default $.Values.image.pullPolicy }}
{{- end }}

{{- define "cleat.pullSecrets" -}}
{{- $secrets := list }}
{{- range .Values.imagePullSecrets }}{{ $secrets = append $secrets (ternary . (dict "name" .) (kindIs "map" .)) }}{{ end }}
{{- include "cleat.fields" (dict "imagePullSecrets" $secrets) }}
{{- end }}

{{/* Takes (list $ ENV), and leaves out what the container's own ENV sets. */}}
{{- define "cleat.proxyEnv" -}}
{{- $proxy := (first .).Values.proxy }}
{{- if $proxy.http_proxy }}
{{- $env := dict "HTTP_PROXY" $proxy.http_proxy "HTTPS_PROXY" $proxy.http_proxy "NO_PROXY" $proxy.no_proxy }}
{{- range last . }}{{ $_ := unset $env (toString .name) }}{{ end }}
{{- range $name, $value := $env }}
- { name: {{ $name }}, value: {{ quote $value }} }
{{- end }}
{{- end }}
{{- end }}

{{/* The fields of a map that are set, as YAML. */}}
{{- define "cleat.fields" -}}
{{- $set := dict }}
{{- range $key, $value := . }}
{{- if $value }}{{ $_ := set $set $key $value }}{{ end }}
{{- end }}
{{- if $set }}{{ toYaml $set }}{{ end }}
{{- end }}

{{/* Takes (list $ "controller") or (list $ "node"), as do the next six. */}}
{{- define "cleat.namespace" -}}
{{ get (get (first .).Values (last .)) "namespaceOverride" | default (first .).Release.Namespace }}
{{- end }}

{{/* The workload's name, and its pods' label app. node.yaml sets DaemonSet for each of additionalDaemonSets. */}}
{{- define "cleat.app" -}}
{{ include "cleat.name" (list (first .) (list "ebs-csi" (last .) (get (first .) "DaemonSet") | compact | join "-")) }}
{{- end }}

{{- define "cleat.podMetadata" -}}
{{- $ := first . }}{{ $part := get $.Values (last .) }}
{{- $labels := merge (dict "app" (include "cleat.app" .)) (include "cleat.selector" $ | fromYaml) $part.podLabels (include "cleat.labels" $ | fromYaml) }}
{{- /* The kubectl plugin finds a trial's pods by it. */}}
{{- if include "cleat.isTrial" $ }}{{ $_ := set $labels "app.kubernetes.io/part-of" "cleat" }}{{ end }}
{{- if get $ "DaemonSet" }}{{ $_ := set $labels "ebs.csi.aws.com/additional-to" (include "cleat.name" (list $ "ebs-csi-node")) }}{{ end }}
{{- $annotations := merge (dict) $part.podAnnotations (dict "kubectl.kubernetes.io/default-container" "ebs-plugin") }}
{{- dict "labels" $labels "annotations" $annotations | toYaml }}
{{- end }}

{{- define "cleat.podSettings" -}}
{{- $ := first . }}{{ $part := get $.Values (last .) }}
{{- $fields := pick $part "priorityClassName" "affinity" "securityContext" "dnsConfig" "initContainers" }}
{{- $_ := merge $fields (include "cleat.pullSecrets" $ | fromYaml) }}
{{- /* The plugins need their token, whatever the account says. */}}
{{- $_ = set $fields "automountServiceAccountToken" (not $part.serviceAccount.automountServiceAccountToken) }}
{{- $_ = set $fields "nodeSelector" (merge (dict "kubernetes.io/os" "linux") $part.nodeSelector) }}
{{- $_ = set $fields "serviceAccountName" $part.serviceAccount.name }}
{{- include "cleat.fields" $fields }}
{{- end }}

{{/* The plugin's container, up to the end of the flags that both plugins take. */}}
{{- define "cleat.plugin" -}}
{{- $ := first . }}{{ $name := last . }}{{ $part := get $.Values $name }}
{{- $healthPort := include "cleat.port" (list $ $name 9808) }}{{ $metricsPort := include "cleat.metricsPort" . -}}
name: ebs-plugin
{{ include "cleat.image" (list $ $.Values.image) }}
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
  - {{ with get $part "httpEndpoint" }}{{ print "--http-endpoint=" . | quote }}{{ else }}--http-endpoint=:{{ $metricsPort }}{{ end }}
  {{- if include "cleat.isTrial" $ }}
  - --driver-name={{ $.Values.driverName }}
  {{- end }}
  - --logging-format={{ $part.loggingFormat | default "text" }}
  - --v={{ ternary 7 $part.logLevel $.Values.debugLogs }}
  {{- if $part.otelTracing }}
  - --enable-otel-tracing
  {{- end }}
{{- end }}

{{- define "cleat.pluginEnv" -}}
{{- $ := first . }}{{ $part := get $.Values (last .) -}}
- { name: CSI_NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
{{- /* A server-side apply refuses a name that stands twice. */}}
{{- $given := list }}{{ range $part.env }}{{ $given = append $given .name }}{{ end }}
{{- range $name, $field := dict "POD_NAME" "name" "POD_NAMESPACE" "namespace" }}
{{- if not (has $name $given) }}
- { name: {{ $name }}, valueFrom: { fieldRef: { fieldPath: metadata.{{ $field }} } } }
{{- end }}
{{- end }}
{{- include "cleat.proxyEnv" (list $ $part.env) }}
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
{{- $given := get (get (first .).Values (last .)) "httpEndpoint" | splitList ":" | last }}
{{- $given | default (include "cleat.port" (append . (get (dict "controller" 3301 "node" 3302) (last .)))) }}
{{- end }}

{{/* The port of a sidecar's metrics, if it serves them: (list $ "resizer"). */}}
{{- define "cleat.sidecarPort" -}}
{{- $ := first . }}
{{- if $.Values.controller.enableMetrics }}{{ get (dict "provisioner" 3302 "attacher" 3303 "resizer" 3304 "snapshotter" 3306) (last .) }}{{ end }}
{{- end }}

{{/* Takes (list $ "node" PORT). On the host's network, the other driver may have the usual ports. */}}
{{- define "cleat.port" -}}
{{- $ := first . }}
{{- if and (include "cleat.isTrial" $) (get (get $.Values (index . 1)) "hostNetwork") }}{{ add (last .) 10 }}{{ else }}{{ last . }}{{ end }}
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
{{- $ := first . }}{{ $name := index . 1 }}{{ $sidecar := get $.Values.sidecars $name }}
{{- $port := include "cleat.sidecarPort" (list $ $name) }}
{{- $env := include "cleat.proxyEnv" (list $ $sidecar.env) | fromYamlArray | default list }}
{{- /* With this, AWS's builds also read the beta API of VolumeAttributesClass. */}}
{{- $fallback := and (has $name (list "provisioner" "resizer")) (contains "-eksbuild." (toString $sidecar.image.tag)) ($.Capabilities.APIVersions.Has "storage.k8s.io/v1beta1/VolumeAttributesClass") }}
{{- if $fallback }}{{ $env = append $env (dict "name" "ENABLE_VAC_FALLBACK" "value" "true") }}{{ end -}}
name: csi-{{ $name }}
{{ include "cleat.image" (list $ $sidecar.image) }}
{{- with $port }}
ports:
  - { name: metrics-{{ get (dict "provisioner" "prov" "attacher" "attach" "snapshotter" "snap") $name | default $name }}, containerPort: {{ . }}, protocol: TCP }
{{- end }}
args:
  - --csi-address=/var/lib/csi/sockets/pluginproxy/csi.sock
  - --v={{ ternary 7 $sidecar.logLevel $.Values.debugLogs }}
  - --kube-api-qps=20
  - --kube-api-burst=100
  - --leader-election={{ $sidecar.leaderElection.enabled }}
  {{- range $key, $value := omit $sidecar.leaderElection "enabled" }}
  {{- with $value }}
  - --leader-election-{{ kebabcase $key }}={{ . }}
  {{- end }}
  {{- end }}
  {{- if and $port (not (regexMatch "-(http-endpoint|metrics-address)" (join " " $sidecar.additionalArgs))) }}
  - --http-endpoint=:{{ $port }}
  {{- end }}
  {{- concat (slice . 2) $sidecar.additionalArgs | toYaml | nindent 2 }}
volumeMounts:
  - { name: socket-dir, mountPath: /var/lib/csi/sockets/pluginproxy/ }
terminationMessagePolicy: FallbackToLogsOnError
{{ include "cleat.fields" (dict
  "env" (concat $env $sidecar.env)
  "envFrom" $.Values.controller.envFrom
  "resources" ($sidecar.resources | default $.Values.controller.resources)
  "securityContext" (mergeOverwrite (deepCopy $.Values.controller.containerSecurityContext) $sidecar.securityContext)) }}
{{- end }}

{{/* Helm merges the default rollingUpdate into any other strategy, where the API server refuses it. */}}
{{- define "cleat.strategy" -}}
{{ ternary . (omit . "rollingUpdate") (eq (get . "type") "RollingUpdate") | toYaml }}
{{- end }}
