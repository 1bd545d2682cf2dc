# The shape of an install of aws-ebs-csi-driver: its names, its containers' names and the selectors of a Helm release,
# which differ from those of Cleat's manifests and cannot be changed. The containers only idle.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: { name: ebs.csi.aws.com }
spec: { attachRequired: true, podInfoOnMount: false, fsGroupPolicy: File }
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ebs-csi-controller-sa
  namespace: kube-system
  annotations: { eks.amazonaws.com/role-arn: "arn:aws:iam::111122223333:role/EBS" }
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: ebs-csi-node-sa, namespace: kube-system }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: ebs-csi-controller, namespace: kube-system }
spec:
  selector:
    matchLabels: &labels
      app: ebs-csi-controller
      app.kubernetes.io/name: aws-ebs-csi-driver
      app.kubernetes.io/instance: aws-ebs-csi-driver
  template:
    metadata: { labels: *labels }
    spec:
      serviceAccountName: ebs-csi-controller-sa
      terminationGracePeriodSeconds: 1
      containers:
        - { name: ebs-plugin, image: "busybox:1.37", command: [sleep, "86400"] }
        - { name: csi-attacher, image: "busybox:1.37", command: [sleep, "86400"] }
        - { name: csi-snapshotter, image: "busybox:1.37", command: [sleep, "86400"] }
---
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: ebs-csi-node, namespace: kube-system }
spec:
  selector:
    matchLabels: &labels
      app: ebs-csi-node
      app.kubernetes.io/name: aws-ebs-csi-driver
      app.kubernetes.io/instance: aws-ebs-csi-driver
  template:
    metadata: { labels: *labels }
    spec:
      serviceAccountName: ebs-csi-node-sa
      terminationGracePeriodSeconds: 1
      containers:
        - { name: ebs-plugin, image: "busybox:1.37", command: [sleep, "86400"] }
        - { name: node-driver-registrar, image: "busybox:1.37", command: [sleep, "86400"] }
