# Made from deploy/chart by `make manifests`. Do not edit.
# Only a release publishes an image. From a checkout, build your own first: see docs/install.md.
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
            - --attacher=false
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
        - name: csi-attacher
          image: "registry.k8s.io/sig-storage/csi-attacher:v4.12.0"
          imagePullPolicy: IfNotPresent
          args:
            - --csi-address=/var/lib/csi/sockets/pluginproxy/csi.sock
            - --v=2
            - --kube-api-qps=20
            - --kube-api-burst=100
            - --leader-election=true
            - --timeout=6m
            - --worker-threads=100
            - --retry-interval-max=1m
            - --feature-gates=MutableCSINodeAllocatableCount=true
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
