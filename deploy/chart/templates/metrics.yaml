{{- /*
A Service, and its ServiceMonitor: (list $ "controller" NAME PORT TARGET-PORT).
Each container has its own, since the annotations of Prometheus name one port.
*/}}
{{- define "cleat.metrics" }}
{{- $ := first . }}{{ $part := get $.Values (index . 1) }}{{ $name := index . 2 }}{{ $port := index . 3 }}
{{- $namespace := include "cleat.namespace" (slice . 0 2) }}
{{- $labels := merge (dict "app" $name) (include "cleat.labels" $ | fromYaml) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
  {{- if $part.enablePrometheusAnnotations }}
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: {{ quote $port }}
  {{- end }}
spec:
  selector:
    app: {{ include "cleat.app" (slice . 0 2) }}
  ports:
    - { name: metrics, port: {{ $port }}, targetPort: {{ last . }} }
  {{- if eq (index . 1) "node" }}
  internalTrafficPolicy: Local
  {{- end }}
{{- $apis := $.Capabilities.APIVersions }}
{{- if or $part.serviceMonitor.forceEnable ($apis.Has "monitoring.coreos.com/v1") ($apis.Has "monitoring.coreos.com/v1/ServiceMonitor") }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  labels: {{- merge (dict) $part.serviceMonitor.labels $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      app: {{ $name }}
  endpoints:
    - port: metrics
      interval: {{ $part.serviceMonitor.interval | default "15s" | quote }}
      {{- with $part.serviceMonitor.relabelings }}
      relabelings: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- end }}

{{- range $name := include "cleat.plugins" . | splitList " " }}
{{- if (get $.Values $name).enableMetrics }}
{{- $part := list $ $name }}{{ $app := include "cleat.app" $part }}
{{- include "cleat.metrics" (list $ $name $app (include "cleat.metricsPort" $part) "metrics") }}
{{- if eq $name "controller" }}
{{- range include "cleat.sidecars" $ | splitList " " }}
{{- $port := include "cleat.sidecarPort" (list $ .) }}
{{- include "cleat.metrics" (list $ $name (print $app "-" .) $port $port) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
