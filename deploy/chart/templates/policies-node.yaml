{{- if .Values.admissionPolicies.enabled }}

{{- include "cleat.policy" (list . "node" "nodes" "" "nodes" "UPDATE") }}
    - message: the node plugin may change only the Node that it runs on
      expression: object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
    - message: the node plugin may only remove the taint {{ .Values.driverName }}/agent-not-ready
      expression: >-
        {{ include "cleat.sameMetadataExcept" list }}
        && {{ include "cleat.sameExcept" (list "spec" "taints") }}
        && object.spec.?taints.orValue([]).all(t, t in oldObject.spec.?taints.orValue([]))
        && oldObject.spec.?taints.orValue([]).all(t, t.key == '{{ .Values.driverName }}/agent-not-ready' || t in object.spec.?taints.orValue([]))

{{- include "cleat.policy" (list . "node" "claims" "" "persistentvolumeclaims/status" "UPDATE") }}
    - message: the node plugin may change only claims that {{ .Values.driverName }} provisioned
      expression: >-
        ['volume.kubernetes.io/storage-provisioner', 'volume.beta.kubernetes.io/storage-provisioner', 'pv.kubernetes.io/migrated-to']
        .exists(key, oldObject.metadata.?annotations[?key].orValue('') == '{{ .Values.driverName }}')
    - message: the node plugin may only finish a resize that is in progress on a node
      expression: >-
        oldObject.status.?allocatedResourceStatuses.?storage.orValue('') == 'NodeResizeInProgress'
        && !object.status.?allocatedResourceStatuses.?storage.hasValue()
        && dyn(object).status.?capacity.?storage == dyn(oldObject).status.?allocatedResources.?storage
        && object.status.?conditions.orValue([]) == oldObject.status.?conditions.orValue([]).filter(c,
          !(c.type in ['Resizing', 'FileSystemResizePending', 'ControllerResizeError', 'NodeResizeError']))
        && {{ include "cleat.sameMetadataExcept" list }}
        && {{ include "cleat.sameExcept" (list "status" "capacity" "conditions" "allocatedResourceStatuses") }}
        && {{ include "cleat.sameExcept" (list "status.capacity" "storage") }}
        && {{ include "cleat.sameExcept" (list "status.allocatedResourceStatuses" "storage") }}

{{- end }}
