{{- define "cleat.daemonSet" }}
{{- $node := .Values.node }}
{{- $part := list . "node" }}
{{- $kubelet := clean $node.kubeletPath }}
{{- $socket := print $kubelet "/plugins/" .Values.driverName "/csi.sock" }}
{{- $name := include "cleat.app" $part }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ include "cleat.namespace" $part }}
  labels: {{- include "cleat.labels" . | nindent 4 }}
  {{- with $node.daemonSetAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  revisionHistoryLimit: {{ $node.revisionHistoryLimit }}
  updateStrategy: {{- include "cleat.strategy" $node.updateStrategy | nindent 4 }}
  selector:
    matchLabels:
      app: {{ $name }}
      {{- include "cleat.selector" . | nindent 6 }}
  template:
    metadata: {{- include "cleat.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "cleat.podSettings" $part | nindent 6 }}
      terminationGracePeriodSeconds: {{ $node.terminationGracePeriodSeconds }}
      {{- if $node.hostNetwork }}
      hostNetwork: true
      {{- end }}
      tolerations:
        {{- if $node.tolerateAllTaints }}
        - operator: Exists
        {{- else }}
        - { key: {{ .Values.driverName }}/agent-not-ready, operator: Exists }
        {{- /* Autoscalers set these before they drain a node, and the plugin must stay to unmount. */}}
        - { key: ToBeDeletedByClusterAutoscaler, operator: Exists }
        - { key: karpenter.sh/disrupted, operator: Exists }
        - { key: karpenter.sh/disruption, operator: Exists }
        {{- with $node.tolerations }}{{ toYaml . | nindent 8 }}{{ end }}
        {{- end }}
      containers:
        - {{ include "cleat.plugin" $part | indent 10 | trim }}
            - --kubelet-registration-path={{ $socket }}
            - --plugin-registration-path={{ $kubelet }}/plugins_registry
            {{- /* Without the right to write, it can still report. */}}
            {{- $resizeRepair := include "cleat.mode" (list "node.resizeRepair" $node.resizeRepair) }}
            - --resize-repair={{ ternary (replace "act" "report" $resizeRepair) $resizeRepair (not (empty $node.serviceAccount.disableMutation)) }}
            {{- with $node.trimInterval }}
            - --trim-interval={{ . }}
            {{- end }}
            {{- if and (include "cleat.isTrial" .) (ge (int $node.trialVolumes) 0) }}
            - --trial-volumes={{ $node.trialVolumes }}
            {{- end }}
            {{- if ge (int $node.volumeAttachLimit) 0 }}
            - --volume-attach-limit={{ $node.volumeAttachLimit }}
            {{- end }}
            {{- if ge (int $node.reservedVolumeAttachments) 0 }}
            - --reserved-volume-attachments={{ $node.reservedVolumeAttachments }}
            {{- end }}
            {{- with $node.metadataSources }}
            - {{ print "--metadata-sources=" . | quote }}
            {{- end }}
            {{- if $node.legacyXFS }}
            - --legacy-xfs
            {{- end }}
            {{- range $node.additionalArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - { name: CSI_ENDPOINT, value: "unix://{{ $socket }}" }
            {{- if $node.serviceAccount.disableMutation }}
            - { name: DISABLE_TAINT_WATCHER, value: "true" }
            {{- end }}
            {{- include "cleat.pluginEnv" $part | nindent 12 }}
          lifecycle:
            preStop:
              exec: { command: [/usr/bin/cleat-node, pre-stop-hook{{ if include "cleat.isTrial" . }}, --driver-name={{ .Values.driverName }}{{ end }}] }
          volumeMounts:
            # Both sockets are reached through this one mount, so their directories can be removed and made again.
            - { name: kubelet-dir, mountPath: {{ $kubelet }}, mountPropagation: Bidirectional }
            - { name: device-dir, mountPath: /dev }
            {{- if $node.selinux }}
            - { name: selinux-sysfs, mountPath: /sys/fs/selinux }
            - { name: selinux-config, mountPath: /etc/selinux/config, readOnly: true }
            {{- end }}
            {{- with $node.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - { name: kubelet-dir, hostPath: { path: {{ $kubelet }}, type: Directory } }
        - { name: device-dir, hostPath: { path: /dev, type: Directory } }
        {{- if $node.selinux }}
        - { name: selinux-sysfs, hostPath: { path: /sys/fs/selinux, type: Directory } }
        - { name: selinux-config, hostPath: { path: /etc/selinux/config, type: File } }
        {{- end }}
        {{- with $node.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
        {{- /* aws-ebs-csi-driver's pod has these too, and users' mounts may name them. */}}
        {{- range $volume, $path := dict "plugin-dir" (dir $socket) "registration-dir" (print $kubelet "/plugins_registry") }}
        {{- $named := printf `"name":%q` $volume }}
        {{- if and (contains $named (list $node.initContainers $node.volumeMounts | toJson)) (not (contains $named (toJson $node.volumes))) }}
        - { name: {{ $volume }}, hostPath: { path: {{ $path }}, type: DirectoryOrCreate } }
        {{- end }}
        {{- end }}
{{- end }}

{{- if .Values.node.enableLinux }}{{ include "cleat.daemonSet" . }}{{ end }}
{{- range $name, $node := .Values.additionalDaemonSets }}
{{- if $node.enableLinux }}
{{- include "cleat.daemonSet" (dict "DaemonSet" $name "Values" (set (omit $.Values "node") "node" $node) "Release" $.Release "Chart" $.Chart) }}
{{- end }}
{{- end }}
