{{- /*
Roles that aws-ebs-csi-driver also has keep its names, so that installing over it leaves none of its wider grants.
The policies in policies-*.yaml narrow the writes further. docs/security.md describes the result.
*/}}
{{- range $name := include "cleat.plugins" . | splitList " " }}
{{- $part := get $.Values $name }}
{{- $madeAlready := and (eq $name "node") (include "cleat.sharesAccount" $) $.Values.controller.serviceAccount.create }}
{{- if and $part.serviceAccount.create (not $madeAlready) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $part.serviceAccount.name }}
  namespace: {{ include "cleat.namespace" (list $ $name) }}
  labels: {{- include "cleat.labels" $ | nindent 4 }}
  {{- with $part.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: {{ $part.serviceAccount.automountServiceAccountToken }}
{{- end }}
{{- end }}

{{- include "cleat.grant" (list . "node" "ebs-csi-node-role" "ebs-csi-node-getter-binding") }}
  - { apiGroups: [""], resources: [nodes], verbs: [get, watch] }
  - { apiGroups: [""], resources: [persistentvolumes, persistentvolumeclaims], verbs: [get] }
  - { apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [get] }
  - { apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [get, list] }
  - { apiGroups: [""], resources: [events], verbs: [create, patch] }
  {{- if not .Values.node.serviceAccount.disableMutation }}
  - { apiGroups: [""], resources: [nodes, persistentvolumeclaims/status], verbs: [patch] }
  {{- end }}

{{- if not .Values.nodeComponentOnly }}
{{- include "cleat.grant" (list . "controller" "cleat-controller" "cleat-controller") }}
  - { apiGroups: [""], resources: [nodes, persistentvolumes, persistentvolumeclaims], verbs: [get, list, watch] }
  - { apiGroups: [""], resources: [pods], verbs: [list, watch, patch] }
  - { apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch] }
  - { apiGroups: [storage.k8s.io], resources: [volumeattributesclasses], verbs: [get] }
  # For deletion holds.
  - { apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get, list, watch] }
  - { apiGroups: [""], resources: [persistentvolumes], verbs: [patch] }
  - { apiGroups: [""], resources: [events], verbs: [create, patch] }
  # To see another controller for this driver name, in any namespace.
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch] }
  # To tell that from a Lease that a namespace's user has written.
  - { apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles, clusterrolebindings], verbs: [list, watch] }

{{- $failover := include "cleat.mode" (list "controller.failover" .Values.controller.failover) }}
{{- if ne $failover "off" }}
{{- include "cleat.grant" (list . "controller" "cleat-failover" "cleat-failover") }}
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get] }
  {{- if include "cleat.removesTaint" . }}
  - { apiGroups: [""], resources: [nodes], verbs: [patch] }
  {{- end }}
  {{- if eq $failover "act" }}
  - { apiGroups: [""], resources: [pods], verbs: [delete] }
  - { apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [delete] }
  {{- end }}
{{- end }}

{{- if ne (include "cleat.mode" (list "controller.labelTags" .Values.controller.labelTags)) "off" }}
{{- include "cleat.grant" (list . "controller" "cleat-label-tags" "cleat-label-tags") }}
  - { apiGroups: [""], resources: [namespaces], verbs: [list, watch] }
{{- end }}

{{- $autoGrow := include "cleat.mode" (list "controller.autoGrow" .Values.controller.autoGrow) }}
{{- if ne $autoGrow "off" }}
{{- include "cleat.grant" (list . "controller" "cleat-auto-grow" "cleat-auto-grow") }}
  - { apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch] }
  {{- if eq $autoGrow "act" }}
  - { apiGroups: [""], resources: [persistentvolumeclaims], verbs: [patch] }
  {{- end }}
{{- end }}

{{- include "cleat.grant" (list . "controller" "ebs-external-attacher-role" "ebs-csi-attacher-binding") }}
  - { apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, patch] }
  - { apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [get, list, watch] }
  - { apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [get, list, watch, patch] }
  - { apiGroups: [storage.k8s.io], resources: [volumeattachments/status], verbs: [patch] }
  {{- with .Values.sidecars.attacher.additionalClusterRoleRules }}{{ toYaml . | nindent 2 }}{{ end }}

{{- include "cleat.grant" (list . "controller" "ebs-external-provisioner-role" "ebs-csi-provisioner-binding") }}
  - { apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete] }
  - { apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update] }
  - { apiGroups: [""], resources: [nodes], verbs: [get, list, watch] }
  - { apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes, volumeattachments, volumeattributesclasses], verbs: [get, list, watch] }
  - { apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get, list, watch, update] }
  - { apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list] }
  {{- with .Values.sidecars.provisioner.additionalClusterRoleRules }}{{ toYaml . | nindent 2 }}{{ end }}

{{- include "cleat.grant" (list . "controller" "ebs-external-resizer-role" "ebs-csi-resizer-binding") }}
  - { apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, patch] }
  - { apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch] }
  - { apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch] }
  - { apiGroups: [storage.k8s.io], resources: [volumeattributesclasses], verbs: [get, list, watch] }
  {{- with .Values.sidecars.resizer.additionalClusterRoleRules }}{{ toYaml . | nindent 2 }}{{ end }}

{{- include "cleat.grant" (list . "controller" "ebs-external-snapshotter-role" "ebs-csi-snapshotter-binding") }}
  - { apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotclasses], verbs: [get, list, watch] }
  - { apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list, watch, update, patch] }
  - { apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents/status], verbs: [update, patch] }
  - { apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotclasses], verbs: [get, list, watch] }
  - { apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotcontents], verbs: [get, list, watch, update, patch] }
  - { apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotcontents/status], verbs: [update, patch] }
  {{- with .Values.sidecars.snapshotter.additionalClusterRoleRules }}{{ toYaml . | nindent 2 }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "cleat.name" (list . "ebs-csi-leases-role") }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "cleat.labels" . | nindent 4 }}
rules:
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "cleat.name" (list . "ebs-csi-leases-rolebinding") }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "cleat.labels" . | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "cleat.name" (list . "ebs-csi-leases-role") }} }
subjects:
  - { kind: ServiceAccount, name: {{ .Values.controller.serviceAccount.name }}, namespace: {{ .Release.Namespace }} }
{{- end }}
