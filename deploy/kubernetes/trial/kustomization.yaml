# Runs Cleat as cleat-trial.ebs.csi.aws.com, beside the present driver. It serves the StorageClass cleat-trial.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [cleat.yaml]
