{{- if not .Values.nodeComponentOnly }}
{{- $controller := .Values.controller }}
{{- $part := list . "controller" }}
{{- $name := include "cleat.app" $part }}
{{- $selector := merge (dict "app" $name) (include "cleat.selector" . | fromYaml) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "cleat.labels" . | nindent 4 }}
  {{- with $controller.deploymentAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  replicas: {{ $controller.replicaCount }}
  revisionHistoryLimit: {{ $controller.revisionHistoryLimit }}
  strategy: {{- include "cleat.strategy" $controller.updateStrategy | nindent 4 }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata: {{- include "cleat.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "cleat.podSettings" $part | nindent 6 }}
      {{- /* Only the controller removes failover's taint, so it must be able to run on a tainted node that has come back. */}}
      {{- $comeBack := list (dict "key" "node.kubernetes.io/out-of-service" "operator" "Exists" "effect" "NoSchedule") }}
      {{- $failover := include "cleat.mode" (list "controller.failover" $controller.failover) }}
      tolerations: {{- toYaml (concat ($controller.tolerations | default list) (ternary (list) $comeBack (empty (include "cleat.removesTaint" .)))) | nindent 8 }}
      topologySpreadConstraints:
        {{- range $controller.topologySpreadConstraints }}
        {{- $constraint := merge (omit . "labelSelector") (dict "labelSelector" (dict "matchLabels" $selector) "matchLabelKeys" (list "pod-template-hash")) }}
        {{- if .labelSelector }}{{ $constraint = mergeOverwrite . (dict "labelSelector" (dict "matchLabels" (dict "app" $name))) }}{{ end }}
        - {{ toYaml $constraint | indent 10 | trim }}
        {{- end }}
      containers:
        - {{ include "cleat.plugin" $part | indent 10 | trim }}
            - --attacher={{ not .Values.sidecars.attacher.enabled }}
            - --drift-repair={{ include "cleat.mode" (list "controller.driftRepair" $controller.driftRepair) }}
            - --resize-repair={{ include "cleat.mode" (list "controller.resizeRepair" $controller.resizeRepair) }}
            - --failover={{ $failover }}
            - --auto-grow={{ include "cleat.mode" (list "controller.autoGrow" $controller.autoGrow) }}
            - --label-tags={{ include "cleat.mode" (list "controller.labelTags" $controller.labelTags) }}
            {{- range $controller.labelTagsAllow }}
            - {{ print "--label-tags-allow=" . | quote }}
            {{- end }}
            {{- with $controller.deletionHold }}
            - --deletion-hold={{ . }}
            {{- end }}
            {{- with $controller.lostZoneTimeout }}
            - --lost-zone-timeout={{ . }}
            {{- end }}
            {{- with $controller.volumeHealthInterval }}
            - --volume-health-interval={{ . }}
            {{- end }}
            {{- with $controller.k8sTagClusterId }}
            - {{ print "--k8s-tag-cluster-id=" . | quote }}
            {{- end }}
            {{- with $controller.extraVolumeTags }}
            - {{ include "cleat.pairs" (list "controller.extraVolumeTags" .) | print "--extra-tags=" | quote }}
            {{- end }}
            {{- with $controller.userAgentExtra }}
            - {{ print "--user-agent-extra=" . | quote }}
            {{- end }}
            {{- if $controller.enableNodeLocalVolumes }}
            - --enable-node-local-volumes
            {{- end }}
            {{- if or $controller.sdkDebugLog .Values.debugLogs }}
            - --aws-sdk-debug-log
            {{- end }}
            {{- range $controller.additionalArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - { name: CSI_ENDPOINT, value: "unix:///var/lib/csi/sockets/pluginproxy/csi.sock" }
            {{- with $controller.region }}
            - { name: AWS_REGION, value: {{ quote . }} }
            {{- end }}
            {{- with .Values.awsAccessSecret }}{{ if .name }}
            - name: AWS_ACCESS_KEY_ID
              valueFrom: { secretKeyRef: { name: {{ quote .name }}, key: {{ quote .keyId }}, optional: true } }
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom: { secretKeyRef: { name: {{ quote .name }}, key: {{ quote .accessKey }}, optional: true } }
            {{- end }}{{ end }}
            - name: AWS_EC2_ENDPOINT
              valueFrom: { configMapKeyRef: { name: aws-meta, key: endpoint, optional: true } }
            {{- include "cleat.pluginEnv" $part | nindent 12 }}
          volumeMounts:
            - { name: socket-dir, mountPath: /var/lib/csi/sockets/pluginproxy/ }
            {{- with $controller.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
        - {{ include "cleat.sidecar" (list . "provisioner" "--timeout=60s" "--worker-threads=100" "--retry-interval-max=1m"
            (print "--default-fstype=" $controller.defaultFsType) (print "--extra-create-metadata=" $controller.extraCreateMetadata)) | indent 10 | trim }}
        {{- /* EBS grows volumes in use. The short retry cap picks up a modification soon after EC2 allows it. */}}
        - {{ include "cleat.sidecar" (list . "resizer" "--timeout=60s" "--workers=100" "--retry-interval-max=30s"
            "--handle-volume-inuse-error=false" "--extra-modify-metadata") | indent 10 | trim }}
        {{- /* It takes group snapshots if it finds their CRDs when it starts. Forcing that gate on would hang a version before 8.7 without them. */}}
        {{- /* When a group becomes ready, snapshot-controller marks its members as not ready again, which only a resync corrects. */}}
        {{- if include "cleat.hasSnapshots" . }}
        - {{ include "cleat.sidecar" (list . "snapshotter" "--timeout=60s" "--worker-threads=100" "--retry-interval-max=1m"
            "--resync-period=30s" "--extra-create-metadata=true") | indent 10 | trim }}
        {{- end }}
        {{- if .Values.sidecars.attacher.enabled }}
        - {{ include "cleat.sidecar" (list . "attacher" "--timeout=6m" "--worker-threads=100" "--retry-interval-max=1m"
            "--feature-gates=MutableCSINodeAllocatableCount=true") | indent 10 | trim }}
        {{- end }}
      volumes:
        {{- $source := dict }}
        {{- range $kind, $settings := $controller.socketDirVolume }}{{ if kindIs "map" $settings }}{{ $_ := set $source $kind $settings }}{{ end }}{{ end }}
        - {{ if $source }}{{ set $source "name" "socket-dir" | toJson }}{{ else }}{ name: socket-dir, emptyDir: {} }{{ end }}
        {{- with $controller.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- $budget := $controller.podDisruptionBudget }}
{{- if $budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "cleat.labels" . | nindent 4 }}
spec:
  {{- /* As in aws-ebs-csi-driver's chart, 0 is not set. */}}
  {{- if has $budget.minAvailable (list "" "0") }}
  maxUnavailable: {{ ternary 1 $budget.maxUnavailable (has $budget.maxUnavailable (list "" "0")) }}
  {{- else }}
  minAvailable: {{ $budget.minAvailable }}
  {{- end }}
  unhealthyPodEvictionPolicy: {{ $budget.unhealthyPodEvictionPolicy | default "AlwaysAllow" }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
{{- end }}
{{- end }}
