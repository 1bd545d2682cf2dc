# A shell beside a volume that the node plugin refused, with the filesystem tools.
# The volume is named a second time, as a block volume, so nothing mounts or formats it.
# docs/refusals.md has the steps. Replace the volume id, the zone and, with the one you run, the image.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: repair
spec:
  storageClassName: ""
  persistentVolumeReclaimPolicy: Retain # Delete would delete the volume under repair.
  volumeMode: Block
  accessModes: [ReadWriteOnce]
  capacity:
    storage: 1Gi # It need not match.
  csi:
    driver: ebs.csi.aws.com
    volumeHandle: vol-0123456789abcdef0
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions:
            - key: topology.kubernetes.io/zone
              operator: In
              values: [us-east-1a]
  claimRef:
    namespace: default
    name: repair
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: repair
  namespace: default
spec:
  storageClassName: ""
  volumeName: repair
  volumeMode: Block
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: repair
  namespace: default
spec:
  terminationGracePeriodSeconds: 1
  automountServiceAccountToken: false
  containers:
    - name: repair
      image: ghcr.io/cleat/cleat:v0.1.0
      command: [sleep, infinity]
      securityContext:
        runAsUser: 0
        allowPrivilegeEscalation: false
        # xfs_repair needs this to flush the disk. Without it, it stops midway and leaves the volume unmountable.
        capabilities: { add: [SYS_ADMIN] }
      volumeDevices:
        - name: volume
          devicePath: /dev/volume
  volumes:
    - name: volume
      persistentVolumeClaim:
        claimName: repair
