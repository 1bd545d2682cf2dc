{{- if not .Values.nodeComponentOnly }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ .Values.driverName }}
  labels: {{- include "cleat.labels" . | nindent 4 }}
spec:
  attachRequired: true
  podInfoOnMount: false
  {{- with int .Values.nodeAllocatableUpdatePeriodSeconds }}
  nodeAllocatableUpdatePeriodSeconds: {{ ternary 10 . (eq . -1) }}
  {{- end }}
  {{- if not .Values.useOldCSIDriver }}
  fsGroupPolicy: File
  {{- end }}
  {{- if .Values.node.selinux }}
  seLinuxMount: true
  {{- end }}
{{- end }}
