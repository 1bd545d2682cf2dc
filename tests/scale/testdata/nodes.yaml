apiVersion: v1
kind: Node
metadata:
  name: $NODE
  uid: 77777777-0000-4000-8000-0000000$N
  resourceVersion: "$VERSION"
  labels:
    kubernetes.io/arch: amd64
    kubernetes.io/hostname: $NODE
    kubernetes.io/os: linux
    node.kubernetes.io/instance-type: m5.large
    topology.ebs.csi.aws.com/zone: us-east-1a
    topology.kubernetes.io/region: us-east-1
    topology.kubernetes.io/zone: us-east-1a
  annotations:
    csi.volume.kubernetes.io/nodeid: '{"ebs.csi.aws.com":"$INSTANCE"}'
    volumes.kubernetes.io/controller-managed-attach-detach: "true"
spec:
  providerID: aws:///us-east-1a/$INSTANCE
status:
  addresses: [{type: InternalDNS, address: $NODE}, {type: Hostname, address: $NODE}]
  allocatable: {cpu: 1930m, memory: 7227012Ki, pods: "29"}
  capacity: {cpu: "2", memory: 7917188Ki, pods: "29"}
  conditions:
    - {type: MemoryPressure, status: "False", reason: KubeletHasSufficientMemory, message: kubelet has sufficient memory available}
    - {type: DiskPressure, status: "False", reason: KubeletHasNoDiskPressure, message: kubelet has no disk pressure}
    - {type: Ready, status: "True", reason: KubeletReady, message: kubelet is posting ready status}
  images:
    - {names: ["registry.example.com/team-$TEAM/database@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"], sizeBytes: 150000000}
    - {names: ["registry.example.com/team-$TEAM/exporter@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"], sizeBytes: 15000000}
  nodeInfo: {architecture: amd64, operatingSystem: linux, kubeletVersion: v1.34.3, containerRuntimeVersion: "containerd://2.1.4"}
