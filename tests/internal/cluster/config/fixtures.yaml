apiVersion: v1
kind: Secret
metadata: { name: aws-secret, namespace: kube-system }
stringData: { key_id: dummy, access_key: dummy }
---
apiVersion: v1
kind: Secret
metadata: { name: cleat-trial-aws-secret, namespace: kube-system }
stringData: { key_id: dummy-trial, access_key: dummy }
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: { name: xfs }
provisioner: ebs.csi.aws.com
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters: { csi.storage.k8s.io/fstype: xfs }
