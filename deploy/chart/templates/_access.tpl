{{/* The API server's name for a plugin's account: (list $ "node"). */}}
{{- define "cleat.user" -}}
system:serviceaccount:{{ include "cleat.namespace" . }}:{{ (get (first .).Values (last .)).serviceAccount.name }}
{{- end }}

{{- define "cleat.sharesAccount" -}}
{{ if and (not .Values.nodeComponentOnly) (eq (include "cleat.user" (list . "controller")) (include "cleat.user" (list . "node"))) }}true{{ end }}
{{- end }}

{{/*
Binds a ClusterRole to a plugin's account and opens the role, whose rules follow the include:
(list $ "controller" ROLE BINDING).
*/}}
{{- define "cleat.grant" }}
{{- $ := first . }}{{ $role := include "cleat.name" (list $ (index . 2)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "cleat.name" (list $ (index . 3)) }}
  labels: {{- include "cleat.labels" $ | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }} }
subjects:
  - { kind: ServiceAccount, name: {{ (get $.Values (index . 1)).serviceAccount.name }}, namespace: {{ include "cleat.namespace" (slice . 0 2) }} }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{- include "cleat.labels" $ | nindent 4 }}
rules:
{{- end }}

{{/*
Binds a policy to the writes of some resources by the controller, the node plugin or the backups, and opens it.
Its validations follow the include: (list $ "controller" NAME API-GROUP RESOURCES OPERATIONS).
*/}}
{{- define "cleat.policy" }}
{{- $ := first . }}
{{- $name := include "cleat.name" (list $ (printf "cleat-%s-%s" (index . 1) (index . 2))) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "cleat.labels" $ | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "cleat.labels" $ | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [{{ index . 3 | quote }}]
        apiVersions: [v1]
        resources: [{{ index . 4 }}]
        operations: [{{ index . 5 }}]
  matchConditions:
    - name: account
    {{- if eq (index . 1) "backup" }}
      expression: request.userInfo.username.startsWith('system:serviceaccount:' + request.namespace + ':{{ include "cleat.name" (list $ "cleat-backup-") }}')
    {{- else }}
      expression: request.userInfo.username == '{{ include "cleat.user" (slice . 0 2) }}'
    {{- end }}
    {{- /* On a shared account the token's pod tells the plugins apart, where both have a policy. Any other policy binds both. */}}
    {{- $both := or (eq (index . 4) "persistentvolumeclaims/status") (and (eq (index . 4) "nodes") (include "cleat.removesTaint" $)) }}
    {{- if and $both (include "cleat.sharesAccount" $) }}
    - name: pod
      expression: >-
        {{ if eq (index . 1) "node" }}!{{ end }}request.userInfo.?extra[?'authentication.kubernetes.io/pod-name'].orValue([])
        .exists(pod, pod.startsWith('{{ include "cleat.app" (list $ "controller") }}-'))
    {{- end }}
  validations:
{{- end }}

{{/*
CEL that holds when an update changes no field of a map or struct but those named: (list "spec" "taints").
It lists what may change, so a field that Kubernetes adds later is covered.
*/}}
{{- define "cleat.sameExcept" -}}
{{- $path := first . | replace "." ".?" }}
{{- $new := printf "dyn(object).?%s.orValue({})" $path }}
{{- $old := printf "dyn(oldObject).?%s.orValue({})" $path }}
{{- $free := rest . | toJson | replace "\"" "'" -}}
[{{ $old }}].all(old, [{{ $new }}].all(new, new.all(k, k in {{ $free }} || (k in old && old[k] == new[k])) && old.all(k, k in {{ $free }} || k in new)))
{{- end }}

{{/* The same for metadata, where the API server changes some fields itself: (list "annotations"). */}}
{{- define "cleat.sameMetadataExcept" -}}
{{ include "cleat.sameExcept" (concat (list "metadata" "managedFields" "generation") .) }}
{{- end }}

{{/* Failover in the mode report still removes a taint that the mode act has left. To a trial, any such taint is the other driver's. */}}
{{- define "cleat.removesTaint" -}}
{{ if not (or (include "cleat.isTrial" .) (eq (include "cleat.mode" (list "controller.failover" .Values.controller.failover)) "off")) }}true{{ end }}
{{- end }}
