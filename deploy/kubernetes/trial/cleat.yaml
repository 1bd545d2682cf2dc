# Made from deploy/chart by `make manifests`. Do not edit.
# Only a release publishes an image. From a checkout, build your own first: see docs/install.md.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cleat-trial-controller
  namespace: kube-system
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app: cleat-trial-controller
      app.kubernetes.io/name: cleat-trial
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cleat-trial-controller-sa
  namespace: kube-system
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
automountServiceAccountToken: true
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cleat-trial-node-sa
  namespace: kube-system
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
automountServiceAccountToken: true
---
allowVolumeExpansion: true
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
  name: cleat-trial
parameters:
  encrypted: "true"
  type: gp3
provisioner: cleat-trial.ebs.csi.aws.com
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cleat-trial-node-role
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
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
  name: cleat-trial-controller
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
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
  name: cleat-trial-failover
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
rules:
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cleat-trial-external-attacher-role
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
rules:
  - { apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, patch] }
  - { apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [get, list, watch] }
  - { apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [get, list, watch, patch] }
  - { apiGroups: [storage.k8s.io], resources: [volumeattachments/status], verbs: [patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cleat-trial-external-provisioner-role
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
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
  name: cleat-trial-external-resizer-role
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
rules:
  - { apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, patch] }
  - { apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch] }
  - { apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch] }
  - { apiGroups: [storage.k8s.io], resources: [volumeattributesclasses], verbs: [get, list, watch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cleat-trial-external-snapshotter-role
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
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
  name: cleat-trial-node-getter-binding
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cleat-trial-node-role }
subjects:
  - { kind: ServiceAccount, name: cleat-trial-node-sa, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cleat-trial-controller
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cleat-trial-controller }
subjects:
  - { kind: ServiceAccount, name: cleat-trial-controller-sa, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cleat-trial-failover
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cleat-trial-failover }
subjects:
  - { kind: ServiceAccount, name: cleat-trial-controller-sa, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cleat-trial-attacher-binding
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cleat-trial-external-attacher-role }
subjects:
  - { kind: ServiceAccount, name: cleat-trial-controller-sa, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cleat-trial-provisioner-binding
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cleat-trial-external-provisioner-role }
subjects:
  - { kind: ServiceAccount, name: cleat-trial-controller-sa, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cleat-trial-resizer-binding
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cleat-trial-external-resizer-role }
subjects:
  - { kind: ServiceAccount, name: cleat-trial-controller-sa, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cleat-trial-snapshotter-binding
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cleat-trial-external-snapshotter-role }
subjects:
  - { kind: ServiceAccount, name: cleat-trial-controller-sa, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: cleat-trial-leases-role
  namespace: kube-system
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
rules:
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: cleat-trial-leases-rolebinding
  namespace: kube-system
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: cleat-trial-leases-role }
subjects:
  - { kind: ServiceAccount, name: cleat-trial-controller-sa, namespace: kube-system }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cleat-trial-node
  namespace: kube-system
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
spec:
  revisionHistoryLimit: 10
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
    type: RollingUpdate
  selector:
    matchLabels:
      app: cleat-trial-node
      app.kubernetes.io/name: "cleat-trial"
  template:
    metadata:
      annotations:
        kubectl.kubernetes.io/default-container: ebs-plugin
      labels:
        app: cleat-trial-node
        app.kubernetes.io/name: cleat-trial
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
      securityContext:
        runAsGroup: 0
        runAsNonRoot: false
        runAsUser: 0
      serviceAccountName: cleat-trial-node-sa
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
            - --driver-name=cleat-trial.ebs.csi.aws.com
            - --logging-format=text
            - --v=2
            - --kubelet-registration-path=/var/lib/kubelet/plugins/cleat-trial.ebs.csi.aws.com/csi.sock
            - --plugin-registration-path=/var/lib/kubelet/plugins_registry
            - --resize-repair=act
          env:
            - { name: CSI_ENDPOINT, value: "unix:///var/lib/kubelet/plugins/cleat-trial.ebs.csi.aws.com/csi.sock" }
            - { name: CSI_NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: POD_NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
          lifecycle:
            preStop:
              exec: { command: [/usr/bin/cleat-node, pre-stop-hook, --driver-name=cleat-trial.ebs.csi.aws.com] }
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
  name: cleat-trial-controller
  namespace: kube-system
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
spec:
  replicas: 2
  revisionHistoryLimit: 10
  strategy:
    rollingUpdate:
      maxUnavailable: 1
    type: RollingUpdate
  selector:
    matchLabels:
      app: cleat-trial-controller
      app.kubernetes.io/name: cleat-trial
  template:
    metadata:
      annotations:
        kubectl.kubernetes.io/default-container: ebs-plugin
      labels:
        app: cleat-trial-controller
        app.kubernetes.io/name: cleat-trial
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
      securityContext:
        fsGroup: 1000
        runAsGroup: 1000
        runAsNonRoot: true
        runAsUser: 1000
      serviceAccountName: cleat-trial-controller-sa
      tolerations:
        - key: CriticalAddonsOnly
          operator: Exists
        - effect: NoExecute
          operator: Exists
          tolerationSeconds: 300
      topologySpreadConstraints:
        - labelSelector:
            matchLabels:
              app: cleat-trial-controller
              app.kubernetes.io/name: cleat-trial
          matchLabelKeys:
          - pod-template-hash
          maxSkew: 1
          topologyKey: topology.kubernetes.io/zone
          whenUnsatisfiable: ScheduleAnyway
        - labelSelector:
            matchLabels:
              app: cleat-trial-controller
              app.kubernetes.io/name: cleat-trial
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
            - --driver-name=cleat-trial.ebs.csi.aws.com
            - --logging-format=text
            - --v=2
            - --attacher=true
            - --drift-repair=act
            - --resize-repair=act
            - --failover=report
            - --auto-grow=off
            - --label-tags=off
            - "--k8s-tag-cluster-id=cleat-trial"
            - "--user-agent-extra=kustomize"
          env:
            - { name: CSI_ENDPOINT, value: "unix:///var/lib/csi/sockets/pluginproxy/csi.sock" }
            - name: AWS_ACCESS_KEY_ID
              valueFrom: { secretKeyRef: { name: "cleat-trial-aws-secret", key: "key_id", optional: true } }
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom: { secretKeyRef: { name: "cleat-trial-aws-secret", key: "access_key", optional: true } }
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
  name: cleat-trial.ebs.csi.aws.com
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
spec:
  attachRequired: true
  podInfoOnMount: false
  nodeAllocatableUpdatePeriodSeconds: 10
  fsGroupPolicy: File
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-trial-controller-pods
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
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
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:cleat-trial-controller-sa'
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
  name: cleat-trial-controller-claims
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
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
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:cleat-trial-controller-sa'
  validations:
    - message: the controller may not change what a claim asks for
      expression: >-
        [dyn(oldObject).?spec.orValue({})].all(old, [dyn(object).?spec.orValue({})].all(new, new.all(k, k in [] || (k in old && old[k] == new[k])) && old.all(k, k in [] || k in new)))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-trial-controller-volumes
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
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
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:cleat-trial-controller-sa'
  validations:
    - message: the controller may write only PersistentVolumes of cleat-trial.ebs.csi.aws.com
      expression: >-
        [dyn(object), dyn(oldObject)].all(pv, pv == null
          || pv.spec.?csi.?driver.orValue('') == 'cleat-trial.ebs.csi.aws.com')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-trial-controller-attachments
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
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
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:cleat-trial-controller-sa'
  validations:
    - message: the controller may write only VolumeAttachments of cleat-trial.ebs.csi.aws.com
      expression: oldObject.spec.attacher == 'cleat-trial.ebs.csi.aws.com'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-trial-controller-snapshots
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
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
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:cleat-trial-controller-sa'
  validations:
    - message: the controller may write only VolumeSnapshotContents of cleat-trial.ebs.csi.aws.com
      expression: object.spec.driver == 'cleat-trial.ebs.csi.aws.com' && oldObject.spec.driver == 'cleat-trial.ebs.csi.aws.com'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-trial-controller-group-snapshots
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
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
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:cleat-trial-controller-sa'
  validations:
    - message: the controller may write only VolumeGroupSnapshotContents of cleat-trial.ebs.csi.aws.com
      expression: object.spec.driver == 'cleat-trial.ebs.csi.aws.com' && oldObject.spec.driver == 'cleat-trial.ebs.csi.aws.com'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-trial-controller-own-claims
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [persistentvolumeclaims, persistentvolumeclaims/status]
        operations: [UPDATE]
  matchConditions:
    - name: account
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:cleat-trial-controller-sa'
  validations:
    - message: a trial may change only claims that it provisions, or whose class is named after it
      expression: >-
        ['volume.kubernetes.io/storage-provisioner', 'volume.beta.kubernetes.io/storage-provisioner']
        .exists(key, oldObject.metadata.?annotations[?key].orValue('') == 'cleat-trial.ebs.csi.aws.com')
        || (oldObject.spec.?storageClassName.orValue('') + '-').startsWith('cleat-trial-')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-trial-controller-snapshot-sources
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["snapshot.storage.k8s.io"]
        apiVersions: [v1]
        resources: [volumesnapshots]
        operations: [UPDATE]
  matchConditions:
    - name: account
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:cleat-trial-controller-sa'
  validations:
    - message: a trial may change nothing on a VolumeSnapshot but the provisioner's finalizer
      expression: >-
        object.spec == oldObject.spec
        && [dyn(oldObject).?metadata.orValue({})].all(old, [dyn(object).?metadata.orValue({})].all(new, new.all(k, k in ['managedFields','generation','finalizers'] || (k in old && old[k] == new[k])) && old.all(k, k in ['managedFields','generation','finalizers'] || k in new)))
        && dyn(object).metadata.?finalizers.orValue([]).filter(f, f != 'provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection') == dyn(oldObject).metadata.?finalizers.orValue([]).filter(f, f != 'provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-trial-controller-leases
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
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
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:cleat-trial-controller-sa'
  validations:
    - message: the controller may write only its own and its sidecars' Leases
      expression: object.metadata.name in ['cleat-trial-ebs-csi-aws-com', 'external-resizer-cleat-trial-ebs-csi-aws-com', 'external-snapshotter-leader-cleat-trial-ebs-csi-aws-com', 'external-attacher-leader-cleat-trial-ebs-csi-aws-com', 'cleat-controller-cleat-trial-ebs-csi-aws-com']
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-trial-node-nodes
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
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
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:cleat-trial-node-sa'
  validations:
    - message: the node plugin may change only the Node that it runs on
      expression: object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
    - message: the node plugin may only remove the taint cleat-trial.ebs.csi.aws.com/agent-not-ready
      expression: >-
        [dyn(oldObject).?metadata.orValue({})].all(old, [dyn(object).?metadata.orValue({})].all(new, new.all(k, k in ['managedFields','generation'] || (k in old && old[k] == new[k])) && old.all(k, k in ['managedFields','generation'] || k in new)))
        && [dyn(oldObject).?spec.orValue({})].all(old, [dyn(object).?spec.orValue({})].all(new, new.all(k, k in ['taints'] || (k in old && old[k] == new[k])) && old.all(k, k in ['taints'] || k in new)))
        && object.spec.?taints.orValue([]).all(t, t in oldObject.spec.?taints.orValue([]))
        && oldObject.spec.?taints.orValue([]).all(t, t.key == 'cleat-trial.ebs.csi.aws.com/agent-not-ready' || t in object.spec.?taints.orValue([]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cleat-trial-node-claims
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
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
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:cleat-trial-node-sa'
  validations:
    - message: the node plugin may change only claims that cleat-trial.ebs.csi.aws.com provisioned
      expression: >-
        ['volume.kubernetes.io/storage-provisioner', 'volume.beta.kubernetes.io/storage-provisioner', 'pv.kubernetes.io/migrated-to']
        .exists(key, oldObject.metadata.?annotations[?key].orValue('') == 'cleat-trial.ebs.csi.aws.com')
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
  name: cleat-trial-controller-pods
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
spec:
  policyName: cleat-trial-controller-pods
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-trial-controller-claims
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
spec:
  policyName: cleat-trial-controller-claims
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-trial-controller-volumes
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
spec:
  policyName: cleat-trial-controller-volumes
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-trial-controller-attachments
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
spec:
  policyName: cleat-trial-controller-attachments
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-trial-controller-snapshots
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
spec:
  policyName: cleat-trial-controller-snapshots
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-trial-controller-group-snapshots
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
spec:
  policyName: cleat-trial-controller-group-snapshots
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-trial-controller-own-claims
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
spec:
  policyName: cleat-trial-controller-own-claims
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-trial-controller-snapshot-sources
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
spec:
  policyName: cleat-trial-controller-snapshot-sources
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-trial-controller-leases
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
spec:
  policyName: cleat-trial-controller-leases
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-trial-node-nodes
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
spec:
  policyName: cleat-trial-node-nodes
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cleat-trial-node-claims
  labels:
    app.kubernetes.io/name: cleat-trial
    app.kubernetes.io/part-of: cleat-trial
spec:
  policyName: cleat-trial-node-claims
  validationActions: [Deny]
