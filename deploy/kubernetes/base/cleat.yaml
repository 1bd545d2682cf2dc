# Made from deploy/chart by `make manifests`. Do not edit.
# Only a release publishes an image. From a checkout, build your own first: see docs/install.md.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ebs-csi-controller
  namespace: kube-system
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app: ebs-csi-controller
      app.kubernetes.io/name: aws-ebs-csi-driver
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ebs-csi-controller-sa
  namespace: kube-system
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
automountServiceAccountToken: true
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ebs-csi-node-sa
  namespace: kube-system
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
automountServiceAccountToken: true
---
allowVolumeExpansion: true
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
  name: cleat-gp3
parameters:
  encrypted: "true"
  type: gp3
provisioner: ebs.csi.aws.com
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ebs-csi-node-role
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
rules:
  - { apiGroups: [""], resources: [nodes], verbs: [get, watch] }
  - { apiGroups: [""], resources: [persistentvolumes, persistentvolumeclaims], verbs: [get] }
  - { apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [get] }
  - { apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [get, list] }
  - { apiGroups: [""], resources: [events], verbs: [create, patch] }
  - { apiGroups: [""], resources: [nodes, persistentvolumeclaims/status], verbs: [patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cleat-controller
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
rules:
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cleat-failover
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
rules:
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get] }
  - { apiGroups: [""], resources: [nodes], verbs: [patch] }
  - { apiGroups: [""], resources: [pods], verbs: [delete] }
  - { apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [delete] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ebs-external-attacher-role
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
rules:
  - { apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, patch] }
  - { apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [get, list, watch] }
  - { apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [get, list, watch, patch] }
  - { apiGroups: [storage.k8s.io], resources: [volumeattachments/status], verbs: [patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ebs-external-provisioner-role
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
rules:
  - { apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete] }
  - { apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update] }
  - { apiGroups: [""], resources: [nodes], verbs: [get, list, watch] }
  - { apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes, volumeattachments, volumeattributesclasses], verbs: [get, list, watch] }
  - { apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get, list, watch, update] }
  - { apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ebs-external-resizer-role
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
rules:
  - { apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, patch] }
  - { apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch] }
  - { apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch] }
  - { apiGroups: [storage.k8s.io], resources: [volumeattributesclasses], verbs: [get, list, watch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ebs-external-snapshotter-role
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
rules:
  - { apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotclasses], verbs: [get, list, watch] }
  - { apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list, watch, update, patch] }
  - { apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents/status], verbs: [update, patch] }
  - { apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotclasses], verbs: [get, list, watch] }
  - { apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotcontents], verbs: [get, list, watch, update, patch] }
  - { apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotcontents/status], verbs: [update, patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ebs-csi-node-getter-binding
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ebs-csi-node-role }
subjects:
  - { kind: ServiceAccount, name: ebs-csi-node-sa, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cleat-controller
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cleat-controller }
subjects:
  - { kind: ServiceAccount, name: ebs-csi-controller-sa, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cleat-failover
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cleat-failover }
subjects:
  - { kind: ServiceAccount, name: ebs-csi-controller-sa, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ebs-csi-attacher-binding
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ebs-external-attacher-role }
subjects:
  - { kind: ServiceAccount, name: ebs-csi-controller-sa, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ebs-csi-provisioner-binding
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ebs-external-provisioner-role }
subjects:
  - { kind: ServiceAccount, name: ebs-csi-controller-sa, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ebs-csi-resizer-binding
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ebs-external-resizer-role }
subjects:
  - { kind: ServiceAccount, name: ebs-csi-controller-sa, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ebs-csi-snapshotter-binding
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ebs-external-snapshotter-role }
subjects:
  - { kind: ServiceAccount, name: ebs-csi-controller-sa, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ebs-csi-leases-role
  namespace: kube-system
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
rules:
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ebs-csi-leases-rolebinding
  namespace: kube-system
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: ebs-csi-leases-role }
subjects:
  - { kind: ServiceAccount, name: ebs-csi-controller-sa, namespace: kube-system }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ebs-csi-node
  namespace: kube-system
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  revisionHistoryLimit: 10
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
    type: RollingUpdate
  selector:
    matchLabels:
      app: ebs-csi-node
      app.kubernetes.io/name: "aws-ebs-csi-driver"
  template:
    metadata:
      annotations:
        kubectl.kubernetes.io/default-container: ebs-plugin
      labels:
        app: ebs-csi-node
        app.kubernetes.io/name: aws-ebs-csi-driver
        app.kubernetes.io/part-of: cleat
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
                - auto
                - hybrid
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-node-critical
      securityContext:
        runAsGroup: 0
        runAsNonRoot: false
        runAsUser: 0
      serviceAccountName: ebs-csi-node-sa
      terminationGracePeriodSeconds: 30
      tolerations:
        - operator: Exists
      containers:
        - name: ebs-plugin
          image: "ghcr.io/cleat/cleat:v0.1.0"
          imagePullPolicy: IfNotPresent
          ports:
            - { name: healthz, containerPort: 9808, protocol: TCP }
            - { name: metrics, containerPort: 3302, protocol: TCP }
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
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 10m
              memory: 40Mi
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          command: [/usr/bin/cleat-node]
          args:
            - node
            - --health-endpoint=:9808
            - --http-endpoint=:3302
            - --logging-format=text
            - --v=2
            - --kubelet-registration-path=/var/lib/kubelet/plugins/ebs.csi.aws.com/csi.sock
            - --plugin-registration-path=/var/lib/kubelet/plugins_registry
            - --resize-repair=act
          env:
            - { name: CSI_ENDPOINT, value: "unix:///var/lib/kubelet/plugins/ebs.csi.aws.com/csi.sock" }
            - { name: CSI_NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: POD_NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
          lifecycle:
            preStop:
              exec: { command: [/usr/bin/cleat-node, pre-stop-hook] }
          volumeMounts:
            # Both sockets are reached through this one mount, so their directories can be removed and made again.
            - { name: kubelet-dir, mountPath: /var/lib/kubelet, mountPropagation: Bidirectional }
            - { name: device-dir, mountPath: /dev }
      volumes:
        - { name: kubelet-dir, hostPath: { path: /var/lib/kubelet, type: Directory } }
        - { name: device-dir, hostPath: { path: /dev, type: Directory } }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ebs-csi-controller
  namespace: kube-system
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  replicas: 2
  revisionHistoryLimit: 10
  strategy:
    rollingUpdate:
      maxUnavailable: 1
    type: RollingUpdate
  selector:
    matchLabels:
      app: ebs-csi-controller
      app.kubernetes.io/name: aws-ebs-csi-driver
  template:
    metadata:
      annotations:
        kubectl.kubernetes.io/default-container: ebs-plugin
      labels:
        app: ebs-csi-controller
        app.kubernetes.io/name: aws-ebs-csi-driver
        app.kubernetes.io/part-of: cleat
    spec:
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - preference:
              matchExpressions:
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
                - auto
                - hybrid
            weight: 1
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-cluster-critical
      securityContext:
        fsGroup: 1000
        runAsGroup: 1000
        runAsNonRoot: true
        runAsUser: 1000
      serviceAccountName: ebs-csi-controller-sa
      tolerations:
        - key: CriticalAddonsOnly
          operator: Exists
        - effect: NoExecute
          operator: Exists
          tolerationSeconds: 300
        - effect: NoSchedule
          key: node.kubernetes.io/out-of-service
          operator: Exists
      topologySpreadConstraints:
        - labelSelector:
            matchLabels:
              app: ebs-csi-controller
              app.kubernetes.io/name: aws-ebs-csi-driver
          matchLabelKeys:
          - pod-template-hash
          maxSkew: 1
          topologyKey: topology.kubernetes.io/zone
          whenUnsatisfiable: ScheduleAnyway
        - labelSelector:
            matchLabels:
              app: ebs-csi-controller
              app.kubernetes.io/name: aws-ebs-csi-driver
          matchLabelKeys:
          - pod-template-hash
          maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
      containers:
        - name: ebs-plugin
          image: "ghcr.io/cleat/cleat:v0.1.0"
          imagePullPolicy: IfNotPresent
          ports:
            - { name: healthz, containerPort: 9808, protocol: TCP }
            - { name: metrics, containerPort: 3301, protocol: TCP }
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
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 10m
              memory: 40Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
          command: [/usr/bin/cleat-controller]
          args:
            - controller
            - --health-endpoint=:9808
            - --http-endpoint=:3301
            - --logging-format=text
            - --v=2
            - --attacher=true
            - --drift-repair=act
            - --resize-repair=act
            - --failover=act
            - --auto-grow=off
            - --label-tags=off
            - "--user-agent-extra=kustomize"
          env:
            - { name: CSI_ENDPOINT, value: "unix:///var/lib/csi/sockets/pluginproxy/csi.sock" }
            - name: AWS_ACCESS_KEY_ID
              valueFrom: { secretKeyRef: { name: "aws-secret", key: "key_id", optional: true } }
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom: { secretKeyRef: { name: "aws-secret", key: "access_key", optional: true } }
            - name: AWS_EC2_ENDPOINT
              valueFrom: { configMapKeyRef: { name: aws-meta, key: endpoint, optional: true } }
            - { name: CSI_NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: POD_NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
          volumeMounts:
            - { name: socket-dir, mountPath: /var/lib/csi/sockets/pluginproxy/ }
        - name: csi-provisioner
          image: "registry.k8s.io/sig-storage/csi-provisioner:v6.4.1"
          imagePullPolicy: IfNotPresent
          args:
            - --csi-address=/var/lib/csi/sockets/pluginproxy/csi.sock
            - --v=2
            - --kube-api-qps=20
            - --kube-api-burst=100
            - --leader-election=true
            - --timeout=60s
            - --worker-threads=100
            - --retry-interval-max=1m
            - --default-fstype=ext4
            - --extra-create-metadata=true
          volumeMounts:
            - { name: socket-dir, mountPath: /var/lib/csi/sockets/pluginproxy/ }
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 10m
              memory: 40Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
        - name: csi-resizer
          image: "registry.k8s.io/sig-storage/csi-resizer:v2.3.1"
          imagePullPolicy: IfNotPresent
          args:
            - --csi-address=/var/lib/csi/sockets/pluginproxy/csi.sock
            - --v=2
            - --kube-api-qps=20
            - --kube-api-burst=100
            - --leader-election=true
            - --timeout=60s
            - --workers=100
            - --retry-interval-max=30s
            - --handle-volume-inuse-error=false
            - --extra-modify-metadata
          volumeMounts:
            - { name: socket-dir, mountPath: /var/lib/csi/sockets/pluginproxy/ }
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 10m
              memory: 40Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
        - name: csi-snapshotter
          image: "registry.k8s.io/sig-storage/csi-snapshotter:v8.7.1"
          imagePullPolicy: IfNotPresent
          args:
            - --csi-address=/var/lib/csi/sockets/pluginproxy/csi.sock
            - --v=2
            - --kube-api-qps=20
            - --kube-api-burst=100
            - --leader-election=true
            - --timeout=60s
            - --worker-threads=100
            - --retry-interval-max=1m
            - --resync-period=30s
            - --extra-create-metadata=true
          volumeMounts:
            - { name: socket-dir, mountPath: /var/lib/csi/sockets/pluginproxy/ }
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 10m
              memory: 40Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
      volumes:
        - { name: socket-dir, emptyDir: {} }
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: ebs.csi.aws.com
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  attachRequired: true
  podInfoOnMount: false
  nodeAllocatableUpdatePeriodSeconds: 10
  fsGroupPolicy: File
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-backup-claims
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [persistentvolumeclaims]
        operations: [UPDATE]
  matchConditions:
    - name: account
      expression: request.userInfo.username.startsWith('system:serviceaccount:' + request.namespace + ':cleat-backup-')
  validations:
    - message: a scheduled backup may change nothing on a claim but the labels backup.ebs.csi.aws.com/*
      expression: >-
        object.spec == oldObject.spec
        && [dyn(oldObject).?metadata.orValue({})].all(old, [dyn(object).?metadata.orValue({})].all(new, new.all(k, k in ['managedFields','generation','labels'] || (k in old && old[k] == new[k])) && old.all(k, k in ['managedFields','generation','labels'] || k in new)))
        && (object.metadata.?labels.orValue({}).map(k, k) + oldObject.metadata.?labels.orValue({}).map(k, k))
        .all(k, k.startsWith('backup.ebs.csi.aws.com/') || object.metadata.?labels[?k] == oldObject.metadata.?labels[?k])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-backup-groups
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["groupsnapshot.storage.k8s.io"]
        apiVersions: [v1]
        resources: [volumegroupsnapshots]
        operations: [CREATE, DELETE]
  matchConditions:
    - name: account
      expression: request.userInfo.username.startsWith('system:serviceaccount:' + request.namespace + ':cleat-backup-')
  validations:
    - message: a scheduled backup may make and delete only VolumeGroupSnapshots with the label ebs.csi.aws.com/backup
      expression: >-
        [dyn(object), dyn(oldObject)].all(group, group == null || 'ebs.csi.aws.com/backup' in group.metadata.?labels.orValue({}))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-controller-pods
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [UPDATE]
  matchConditions:
    - name: account
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:ebs-csi-controller-sa'
  validations:
    - message: the controller may change nothing on a pod but the annotation ebs.csi.aws.com/resize-requested
      expression: >-
        object.spec == oldObject.spec
        && [dyn(oldObject).?metadata.orValue({})].all(old, [dyn(object).?metadata.orValue({})].all(new, new.all(k, k in ['managedFields','generation','annotations'] || (k in old && old[k] == new[k])) && old.all(k, k in ['managedFields','generation','annotations'] || k in new)))
        && [dyn(oldObject).?metadata.?annotations.orValue({})].all(old, [dyn(object).?metadata.?annotations.orValue({})].all(new, new.all(k, k in ['ebs.csi.aws.com/resize-requested'] || (k in old && old[k] == new[k])) && old.all(k, k in ['ebs.csi.aws.com/resize-requested'] || k in new)))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-controller-nodes
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes]
        operations: [UPDATE]
  matchConditions:
    - name: account
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:ebs-csi-controller-sa'
  validations:
    - message: the controller may change nothing on a Node but its own out-of-service taint
      expression: >-
        [dyn(oldObject).?metadata.orValue({})].all(old, [dyn(object).?metadata.orValue({})].all(new, new.all(k, k in ['managedFields','generation'] || (k in old && old[k] == new[k])) && old.all(k, k in ['managedFields','generation'] || k in new)))
        && [dyn(oldObject).?spec.orValue({})].all(old, [dyn(object).?spec.orValue({})].all(new, new.all(k, k in ['taints'] || (k in old && old[k] == new[k])) && old.all(k, k in ['taints'] || k in new)))
        && object.spec.?taints.orValue([]).filter(t, !(t.key == 'node.kubernetes.io/out-of-service' && t.effect == 'NoSchedule' && t.?value.orValue('').startsWith('cleat-')))
        == oldObject.spec.?taints.orValue([]).filter(t, !(t.key == 'node.kubernetes.io/out-of-service' && t.effect == 'NoSchedule' && t.?value.orValue('').startsWith('cleat-')))
    - message: the controller may taint only the Node of an EC2 instance
      expression: >-
        oldObject.spec.?providerID.orValue('').startsWith('aws://')
        || !object.spec.?taints.orValue([]).exists(t, (t.key == 'node.kubernetes.io/out-of-service' && t.effect == 'NoSchedule' && t.?value.orValue('').startsWith('cleat-')))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-controller-pod-deletions
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [DELETE]
  matchConditions:
    - name: account
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:ebs-csi-controller-sa'
  validations:
    - message: the controller may delete only a pod that is on a node and has a claim or an EBS volume
      expression: >-
        oldObject.spec.?nodeName.orValue('') != ''
        && oldObject.spec.?volumes.orValue([]).exists(v, has(v.persistentVolumeClaim) || has(v.ephemeral) || has(v.awsElasticBlockStore))
    - message: the controller may not delete a pod that is exempt from failover
      expression: oldObject.metadata.?annotations[?'ebs.csi.aws.com/failover'].orValue('act').trim().lowerAscii() == 'act'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-controller-claims
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [persistentvolumeclaims]
        operations: [UPDATE]
  matchConditions:
    - name: account
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:ebs-csi-controller-sa'
  validations:
    - message: the controller may not change what a claim asks for
      expression: >-
        [dyn(oldObject).?spec.orValue({})].all(old, [dyn(object).?spec.orValue({})].all(new, new.all(k, k in [] || (k in old && old[k] == new[k])) && old.all(k, k in [] || k in new)))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-controller-volumes
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [persistentvolumes]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: account
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:ebs-csi-controller-sa'
  validations:
    - message: the controller may write only PersistentVolumes of EBS
      expression: >-
        [dyn(object), dyn(oldObject)].all(pv, pv == null
          || pv.spec.?csi.?driver.orValue('') == 'ebs.csi.aws.com' || has(pv.spec.awsElasticBlockStore))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-controller-attachments
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["storage.k8s.io"]
        apiVersions: [v1]
        resources: [volumeattachments, volumeattachments/status]
        operations: [UPDATE, DELETE]
  matchConditions:
    - name: account
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:ebs-csi-controller-sa'
  validations:
    - message: the controller may write only VolumeAttachments of ebs.csi.aws.com
      expression: oldObject.spec.attacher == 'ebs.csi.aws.com'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-controller-snapshots
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["snapshot.storage.k8s.io"]
        apiVersions: [v1]
        resources: [volumesnapshotcontents, volumesnapshotcontents/status]
        operations: [UPDATE]
  matchConditions:
    - name: account
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:ebs-csi-controller-sa'
  validations:
    - message: the controller may write only VolumeSnapshotContents of ebs.csi.aws.com
      expression: object.spec.driver == 'ebs.csi.aws.com' && oldObject.spec.driver == 'ebs.csi.aws.com'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-controller-group-snapshots
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["groupsnapshot.storage.k8s.io"]
        apiVersions: [v1]
        resources: [volumegroupsnapshotcontents, volumegroupsnapshotcontents/status]
        operations: [UPDATE]
  matchConditions:
    - name: account
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:ebs-csi-controller-sa'
  validations:
    - message: the controller may write only VolumeGroupSnapshotContents of ebs.csi.aws.com
      expression: object.spec.driver == 'ebs.csi.aws.com' && oldObject.spec.driver == 'ebs.csi.aws.com'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-controller-leases
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["coordination.k8s.io"]
        apiVersions: [v1]
        resources: [leases]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: account
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:ebs-csi-controller-sa'
  validations:
    - message: the controller may write only its own and its sidecars' Leases
      expression: object.metadata.name in ['ebs-csi-aws-com', 'external-resizer-ebs-csi-aws-com', 'external-snapshotter-leader-ebs-csi-aws-com', 'external-attacher-leader-ebs-csi-aws-com', 'cleat-controller']
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-node-nodes
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes]
        operations: [UPDATE]
  matchConditions:
    - name: account
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:ebs-csi-node-sa'
  validations:
    - message: the node plugin may change only the Node that it runs on
      expression: object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
    - message: the node plugin may only remove the taint ebs.csi.aws.com/agent-not-ready
      expression: >-
        [dyn(oldObject).?metadata.orValue({})].all(old, [dyn(object).?metadata.orValue({})].all(new, new.all(k, k in ['managedFields','generation'] || (k in old && old[k] == new[k])) && old.all(k, k in ['managedFields','generation'] || k in new)))
        && [dyn(oldObject).?spec.orValue({})].all(old, [dyn(object).?spec.orValue({})].all(new, new.all(k, k in ['taints'] || (k in old && old[k] == new[k])) && old.all(k, k in ['taints'] || k in new)))
        && object.spec.?taints.orValue([]).all(t, t in oldObject.spec.?taints.orValue([]))
        && oldObject.spec.?taints.orValue([]).all(t, t.key == 'ebs.csi.aws.com/agent-not-ready' || t in object.spec.?taints.orValue([]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-node-claims
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [persistentvolumeclaims/status]
        operations: [UPDATE]
  matchConditions:
    - name: account
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:ebs-csi-node-sa'
  validations:
    - message: the node plugin may change only claims that ebs.csi.aws.com provisioned
      expression: >-
        ['volume.kubernetes.io/storage-provisioner', 'volume.beta.kubernetes.io/storage-provisioner', 'pv.kubernetes.io/migrated-to']
        .exists(key, oldObject.metadata.?annotations[?key].orValue('') == 'ebs.csi.aws.com')
    - message: the node plugin may only finish a resize that is in progress on a node
      expression: >-
        oldObject.status.?allocatedResourceStatuses.?storage.orValue('') == 'NodeResizeInProgress'
        && !object.status.?allocatedResourceStatuses.?storage.hasValue()
        && dyn(object).status.?capacity.?storage == dyn(oldObject).status.?allocatedResources.?storage
        && object.status.?conditions.orValue([]) == oldObject.status.?conditions.orValue([]).filter(c,
          !(c.type in ['Resizing', 'FileSystemResizePending', 'ControllerResizeError', 'NodeResizeError']))
        && [dyn(oldObject).?metadata.orValue({})].all(old, [dyn(object).?metadata.orValue({})].all(new, new.all(k, k in ['managedFields','generation'] || (k in old && old[k] == new[k])) && old.all(k, k in ['managedFields','generation'] || k in new)))
        && [dyn(oldObject).?status.orValue({})].all(old, [dyn(object).?status.orValue({})].all(new, new.all(k, k in ['capacity','conditions','allocatedResourceStatuses'] || (k in old && old[k] == new[k])) && old.all(k, k in ['capacity','conditions','allocatedResourceStatuses'] || k in new)))
        && [dyn(oldObject).?status.?capacity.orValue({})].all(old, [dyn(object).?status.?capacity.orValue({})].all(new, new.all(k, k in ['storage'] || (k in old && old[k] == new[k])) && old.all(k, k in ['storage'] || k in new)))
        && [dyn(oldObject).?status.?allocatedResourceStatuses.orValue({})].all(old, [dyn(object).?status.?allocatedResourceStatuses.orValue({})].all(new, new.all(k, k in ['storage'] || (k in old && old[k] == new[k])) && old.all(k, k in ['storage'] || k in new)))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-backup-claims
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  policyName: cleat-backup-claims
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-backup-groups
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  policyName: cleat-backup-groups
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-controller-pods
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  policyName: cleat-controller-pods
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-controller-nodes
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  policyName: cleat-controller-nodes
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-controller-pod-deletions
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  policyName: cleat-controller-pod-deletions
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-controller-claims
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  policyName: cleat-controller-claims
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-controller-volumes
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  policyName: cleat-controller-volumes
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-controller-attachments
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  policyName: cleat-controller-attachments
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-controller-snapshots
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  policyName: cleat-controller-snapshots
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-controller-group-snapshots
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  policyName: cleat-controller-group-snapshots
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-controller-leases
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  policyName: cleat-controller-leases
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-node-nodes
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  policyName: cleat-node-nodes
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-node-claims
  labels:
    app.kubernetes.io/name: aws-ebs-csi-driver
    app.kubernetes.io/part-of: cleat
spec:
  policyName: cleat-node-claims
  validationActions: [Deny]
