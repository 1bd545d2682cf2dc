#!/usr/bin/env bash
# Renders the plain manifests from the Helm chart.
# Usage: manifests.sh [DEPLOY-DIRECTORY]
set -euo pipefail
helm=$("$(dirname "$0")/helm.sh")/helm
cd "${1:-$(dirname "$0")/../deploy}"

render() {
  echo "# Made from deploy/chart by \`make manifests\`. Do not edit."
  echo "# Only a release publishes an image. From a checkout, build your own first: see docs/install.md."
  "$helm" template kustomize chart --namespace kube-system --kube-version 1.34.0 \
    --set controller.userAgentExtra=kustomize --set sidecars.snapshotter.forceEnable=true "$@" | sed '/^# Source: /d; /^ *$/d'
}

# A template sees the values only after Helm has merged the user's in, so the check needs its own copy.
{
  echo "# Made from values.yaml by \`make manifests\`, for templates/values-check.yaml. Do not edit."
  sed 's/ *# .*//; /^$/d' chart/values.yaml
} >chart/known-values.yaml

render >kubernetes/base/cleat.yaml
render --set driverName=cleat-trial.ebs.csi.aws.com >kubernetes/trial/cleat.yaml
render --set sidecars.attacher.enabled=true --set controller.podDisruptionBudget.enabled=false \
  --show-only templates/controller.yaml >kubernetes/external-attacher/controller.yaml
