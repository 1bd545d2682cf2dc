# Made from values.yaml by `make manifests`, for templates/values-check.yaml. Do not edit.
image:
  containerRegistry: ""
  repository: ghcr.io/cleat/cleat
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
driverName: ebs.csi.aws.com
nameOverride: aws-ebs-csi-driver
customLabels: {}
nodeComponentOnly: false
additionalDaemonSets: {}
debugLogs: false
proxy:
  http_proxy: ""
  no_proxy: ""
awsAccessSecret:
  name: aws-secret
  keyId: key_id
  accessKey: access_key
gp3StorageClass:
  enabled: true
  name: cleat-gp3
defaultStorageClass:
  enabled: false
storageClasses: []
volumeSnapshotClasses: []
backupSchedules: []
useOldCSIDriver: false
nodeAllocatableUpdatePeriodSeconds: -1
admissionPolicies:
  enabled: true
controller:
  driftRepair: act
  resizeRepair: act
  failover: act
  labelTags: "off"
  autoGrow: "off"
  labelTagsAllow: []
  deletionHold: ""
  lostZoneTimeout: ""
  volumeHealthInterval: ""
  region: ""
  k8sTagClusterId: ""
  extraVolumeTags: {}
  extraCreateMetadata: true
  defaultFsType: ext4
  enableNodeLocalVolumes: false
  batching: true
  userAgentExtra: helm
  sdkDebugLog: false
  loggingFormat: text
  logLevel: 2
  additionalArgs: []
  env: []
  envFrom: []
  otelTracing: {}
  enableMetrics: false
  httpEndpoint: ""
  enablePrometheusAnnotations: true
  serviceMonitor:
    forceEnable: false
    labels: {}
    interval: 15s
    relabelings: []
  serviceAccount:
    create: true
    name: ebs-csi-controller-sa
    annotations: {}
    automountServiceAccountToken: true
  replicaCount: 2
  revisionHistoryLimit: 10
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
  podDisruptionBudget:
    enabled: true
    maxUnavailable: ""
    minAvailable: ""
    unhealthyPodEvictionPolicy: AlwaysAllow
  deploymentAnnotations: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 1
          preference:
            matchExpressions:
              - { key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate, auto, hybrid] }
  topologySpreadConstraints:
    - { topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway }
    - { topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway }
  tolerations:
    - { key: CriticalAddonsOnly, operator: Exists }
    - { effect: NoExecute, operator: Exists, tolerationSeconds: 300 }
  resources:
    requests: { cpu: 10m, memory: 40Mi }
    limits: { memory: 256Mi }
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
  containerSecurityContext:
    allowPrivilegeEscalation: false
    capabilities: { drop: [ALL] }
    readOnlyRootFilesystem: true
    seccompProfile: { type: RuntimeDefault }
  dnsConfig: {}
  initContainers: []
  volumes: []
  volumeMounts: []
  socketDirVolume: {}
node:
  enableLinux: true
  namespaceOverride: ""
  resizeRepair: act
  trimInterval: ""
  trialVolumes: -1
  kubeletPath: /var/lib/kubelet
  selinux: false
  legacyXFS: false
  metadataSources: ""
  volumeAttachLimit: -1
  reservedVolumeAttachments: -1
  loggingFormat: text
  logLevel: 2
  additionalArgs: []
  env: []
  envFrom: []
  otelTracing: {}
  enableMetrics: false
  enablePrometheusAnnotations: true
  serviceMonitor:
    forceEnable: false
    labels: {}
    interval: 15s
    relabelings: []
  serviceAccount:
    create: true
    name: ebs-csi-node-sa
    annotations: {}
    automountServiceAccountToken: true
    disableMutation: false
  revisionHistoryLimit: 10
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 10%
  daemonSetAnnotations: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: system-node-critical
  terminationGracePeriodSeconds: 30
  hostNetwork: false
  nodeSelector: {}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - { key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate, auto, hybrid] }
  tolerateAllTaints: true
  tolerations:
    - { effect: NoExecute, operator: Exists, tolerationSeconds: 300 }
  resources:
    requests: { cpu: 10m, memory: 40Mi }
    limits: { memory: 256Mi }
  securityContext:
    runAsNonRoot: false
    runAsUser: 0
    runAsGroup: 0
  containerSecurityContext:
    privileged: true
    readOnlyRootFilesystem: true
  dnsConfig: {}
  initContainers: []
  volumes: []
  volumeMounts: []
sidecars:
  provisioner:
    image:
      repository: registry.k8s.io/sig-storage/csi-provisioner
      tag: v6.4.1
      pullPolicy: IfNotPresent
    <<: &sidecar
      logLevel: 2
      additionalArgs: []
      additionalClusterRoleRules: []
      env: []
      resources: {}
      securityContext: {}
      leaderElection:
        enabled: true
        leaseDuration: ""
        renewDeadline: ""
        retryPeriod: ""
  resizer:
    image:
      repository: registry.k8s.io/sig-storage/csi-resizer
      tag: v2.3.1
      pullPolicy: IfNotPresent
    <<: *sidecar
  snapshotter:
    forceEnable: false
    image:
      repository: registry.k8s.io/sig-storage/csi-snapshotter
      tag: v8.7.1
      pullPolicy: IfNotPresent
    <<: *sidecar
  attacher:
    enabled: false
    image:
      repository: registry.k8s.io/sig-storage/csi-attacher
      tag: v4.12.0
      pullPolicy: IfNotPresent
    <<: *sidecar
