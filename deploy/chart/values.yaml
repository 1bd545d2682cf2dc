# A value that aws-ebs-csi-driver's chart also has means the same here. Those of its values that are not in this file
# have no effect, and Helm's notes name them, or are refused with the reason. Any other value is refused by name.
# After an edit, run `make manifests`.

image:
  containerRegistry: "" # put before every image's repository, so end it with a slash
  repository: ghcr.io/cleat/cleat
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: [] # names of Secrets

# Any other name, such as cleat-trial.ebs.csi.aws.com, makes a trial, which runs beside the driver that has this one.
# Its objects are named after the part before the first dot. templates/_trial.tpl lists what else changes.
driverName: ebs.csi.aws.com

# The label app.kubernetes.io/name. It is part of the workloads' selectors, which cannot change.
nameOverride: aws-ebs-csi-driver
customLabels: {}

# Installs the node plugin alone, where the controller runs in another cluster.
nodeComponentOnly: false
# More DaemonSets of the node plugin, by name. Each has values that are merged over those of node.
additionalDaemonSets: {}
# Sets every log level to 7, and logs the AWS SDK's requests.
debugLogs: false

proxy:
  http_proxy: ""
  no_proxy: ""

# An optional Secret with static keys, for clusters with neither Pod Identity nor IRSA.
awsAccessSecret:
  name: aws-secret
  keyId: key_id
  accessKey: access_key

# An encrypted, expandable gp3 class.
gp3StorageClass:
  enabled: true
  name: cleat-gp3
# The class ebs-csi-default-sc, marked as the cluster's default.
defaultStorageClass:
  enabled: false
# Each entry has a name, optional annotations and labels, and the fields of its kind.
storageClasses: []
volumeSnapshotClasses: []

# Each entry is a CronJob that runs `kubectl cleat backup`, under an account that can do nothing else:
#   - name: postgres # the CronJob is cleat-backup-postgres
#     namespace: databases
#     target: sts/postgres # or pod/NAME or pvc/NAME
#     schedule: "17 * * * *"
#     keep: 48 # or an age, such as 30d
#     # and if need be: class (a VolumeGroupSnapshotClass), timeout, timeZone and suspend
backupSchedules: []

# Leaves fsGroupPolicy out of the CSIDriver.
useOldCSIDriver: false
# How often kubelet asks for the attach limit. 0 is never; -1 is the default, 10.
nodeAllocatableUpdatePeriodSeconds: -1

# The policies that narrow what the service accounts may write: see docs/security.md.
admissionPolicies:
  enabled: true

controller:
  # Each of these is off, report or act.
  driftRepair: act
  resizeRepair: act
  failover: act # see docs/failover.md
  labelTags: "off" # see docs/label-tags.md
  autoGrow: "off" # see docs/auto-grow.md
  # The labels and annotations that labelTags makes into tags, each as [SOURCE:]KEY[=TAG].
  labelTagsAllow: []
  # How long a deleted claim's volume is kept, such as 72h or 7d. Without a hold it is deleted at once.
  deletionHold: ""
  # How long a zone may be silent before its Multi-AZ volumes are moved out, such as 5m. If blank, a person decides.
  lostZoneTimeout: ""
  # How often EC2's checks of each volume are read, at most. If blank, 1m. 0s turns that off.
  volumeHealthInterval: ""

  region: ""
  k8sTagClusterId: ""
  extraVolumeTags: {}
  # For the provisioner. The snapshotter always has it, since Cleat must know which VolumeSnapshotContent asks.
  extraCreateMetadata: true
  defaultFsType: ext4
  enableNodeLocalVolumes: false
  batching: true # has no effect: reads are always shared
  userAgentExtra: helm
  sdkDebugLog: false
  loggingFormat: text
  logLevel: 2
  additionalArgs: []
  env: []
  envFrom: []
  otelTracing: {} # otelServiceName and otelExporterEndpoint

  # The plugin always serves metrics. This makes the sidecars serve theirs, and adds a Service for each.
  enableMetrics: false
  httpEndpoint: "" # where the plugin serves them; :3301 if blank
  enablePrometheusAnnotations: true
  serviceMonitor:
    forceEnable: false # otherwise made only where its API is served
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
    # Set at most one of these two, to a number or a percentage. With neither, one pod may be unavailable.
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
      # Only preferred, so that a cluster that starts on Fargate alone can still run the controller.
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
  # Also the sidecars', unless they have their own.
  resources:
    requests: { cpu: 10m, memory: 40Mi }
    limits: { memory: 256Mi }
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
  # Also the sidecars', unless they have their own.
  containerSecurityContext:
    allowPrivilegeEscalation: false
    capabilities: { drop: [ALL] }
    readOnlyRootFilesystem: true
    seccompProfile: { type: RuntimeDefault }
  dnsConfig: {}
  initContainers: []
  volumes: []
  volumeMounts: []
  socketDirVolume: {} # the source of the socket's volume; an emptyDir if blank

node:
  enableLinux: true # false leaves the DaemonSet out
  namespaceOverride: ""
  resizeRepair: act # off, report or act: see docs/resize.md
  trimInterval: "" # how often filesystems are trimmed; 24h if blank, and 0 is never
  trialVolumes: -1 # how many volumes a trial may attach to a node; -1 is the default, 2
  kubeletPath: /var/lib/kubelet
  selinux: false
  legacyXFS: false
  metadataSources: ""
  # Set at most one of these two.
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
    # Grants no write but Events. The start-up taint is then never removed.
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
  # Used when tolerateAllTaints is false. The start-up taint and those of autoscalers are always tolerated.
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
    forceEnable: false # otherwise run only where the snapshot API is served
    image:
      repository: registry.k8s.io/sig-storage/csi-snapshotter
      tag: v8.7.1
      pullPolicy: IfNotPresent
    <<: *sidecar
  attacher:
    enabled: false # true runs external-attacher in place of the built-in attacher
    image:
      repository: registry.k8s.io/sig-storage/csi-attacher
      tag: v4.12.0
      pullPolicy: IfNotPresent
    <<: *sidecar
