#!/usr/bin/env bash
# Tries a release as someone who downloaded it would, with the programs for this machine.
# Usage: dist-check.sh DIRECTORY
set -euo pipefail
dist=$(cd "$1" && pwd)
cd "$(dirname "$0")/.."
installed=$(mktemp -d)
trap 'rm -rf "$installed"' EXIT

# expect WHAT TEXT COMMAND... fails unless the command prints the text.
expect() {
  local output
  output=$("${@:3}")
  [[ $output == *"$2"* ]] || { echo "$1 lacks \"$2\"" >&2 && exit 1; }
}

(cd "$dist" && sha256sum --check --quiet SHA256SUMS)
version=$(sed -n 's/^  version: //p' "$dist/krew-cleat.yaml")
platform=$(go env GOOS)_$(go env GOARCH)
for name in cleat kubectl-cleat; do
  tar --extract --file "$dist/${name}_${version}_$platform.tar.gz" --directory "$installed"
done
for program in cleat-controller cleat-node ec2sim kubectl-cleat; do
  expect "$program --version" "$version" "$installed/$program" --version
done
expect "Completion" doctor env PATH="$installed:$PATH" kubectl_complete-cleat doc
expect "The krew manifest" "$(sha256sum <"$dist/kubectl-cleat_${version}_$platform.tar.gz" | cut -c1-64)" cat "$dist/krew-cleat.yaml"
image=${IMAGE:-$(sed -n 's/^  repository: //p' deploy/chart/values.yaml)}:$version
for manifest in cleat.yaml cleat-trial.yaml backup-schedule.yaml; do
  expect "$manifest" "$image" cat "$dist/$manifest"
done
expect "The chart" "$image" "$(scripts/helm.sh)/helm" template cleat "$dist/cleat-${version#v}.tgz" --kube-version 1.34.0

ln -s cleat-controller "$installed/controller"
ln -s cleat-node "$installed/node"
CLEAT_BIN=$installed go test -count=1 -exec "'$PWD/scripts/as-root.sh'" ./tests/installed
