{{- range $name := list "controller" "node" }}
{{- $part := get $.Values $name }}
{{- $port := include "cleat.metricsPort" (list $ $name) }}
{{- $app := include "cleat.name" (list $ (print "ebs-csi-" $name)) }}
{{- $labels := merge (dict "app" $app) (include "cleat.labels" $ | fromYaml) }}
{{- if $part.enableMetrics }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $app }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
  {{- if $part.enablePrometheusAnnotations }}
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: {{ quote $port }}
  {{- end }}
spec:
  selector:
    app: {{ $app }}
  ports:
    - { name: metrics, port: {{ $port }}, targetPort: metrics }
{{- if or $part.serviceMonitor.forceEnable ($.Capabilities.APIVersions.Has "monitoring.coreos.com/v1") }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $app }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- merge (dict) $part.serviceMonitor.labels $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      app: {{ $app }}
  endpoints:
    - { port: metrics, interval: {{ quote $part.serviceMonitor.interval }} }
{{- end }}
{{- end }}
{{- end }}
