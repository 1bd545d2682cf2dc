apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: $NODE
  namespace: kube-node-lease
  uid: 88888888-0000-4000-8000-0000000$N
  resourceVersion: "$VERSION"
  ownerReferences: [{apiVersion: v1, kind: Node, name: $NODE, uid: 77777777-0000-4000-8000-0000000$N}]
spec:
  holderIdentity: $NODE
  leaseDurationSeconds: 40
  renewTime: $NOW
