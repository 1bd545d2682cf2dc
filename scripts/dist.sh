#!/usr/bin/env bash
# Writes a release into a directory. The same commit and Go version give the same bytes, on any machine and in any path.
# Usage: dist.sh DIRECTORY VERSION [OS/ARCH...]
# IMAGE names the repository that has, or will have, the image of this version. The manifests and the chart then name it.
set -euo pipefail
mkdir -p "$1"
dist=$(cd "$1" && pwd)
version=$2
shift 2
platforms=("$@")
((${#platforms[@]})) || platforms=(linux/amd64 linux/arm64 darwin/amd64 darwin/arm64 windows/amd64)
cd "$(dirname "$0")/.."

# Helm and krew take only semantic versions, and a commit before the first tag is described by its hash alone.
[[ ! $version =~ ^[0-9a-f]{7,40}(-dirty)?$ ]] || version=v0.0.0-g$version
if [[ ! $version =~ ^v[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z.-]+)?$ ]]; then
  echo "The version \"$version\" is not like v1.2.3. Build in a git clone, with such a tag or none, or pass VERSION=v1.2.3." >&2
  exit 2
fi
if [[ ! ${IMAGE:-} =~ ^(([a-z0-9.-]+(:[0-9]+)?/)?[a-z0-9._/-]+)?$ ]]; then
  echo "IMAGE=$IMAGE is not a repository in lower case. Leave out the tag, which is the version." >&2
  exit 2
fi
if [[ $(tar --version) != *"GNU tar"* ]]; then
  echo "Reproducible archives need GNU tar first on the PATH." >&2
  exit 1
fi

module=$(go list -m)
epoch=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || echo 315532800)} # else 1980, the first year that zip knows
export LC_ALL=C TZ=UTC CGO_ENABLED=0 GOFLAGS='-trimpath -buildvcs=false' GOAMD64=v1 GOARM64=v8.0 GOEXPERIMENT='' GOWORK=off
unset GZIP TAR_OPTIONS ZIP ZIPOPT
umask 022
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
out=$work/out
mkdir "$out"

# pack ARCHIVE DIRECTORY leaves out all that differs between builds: order, owners, modes and times.
pack() (
  cd "$2"
  chmod -R u=rwX,go=rX,ug-s .
  find . -exec touch --date="@$epoch" {} +
  case $1 in
  *.zip) zip -qX "$out/$1" -- * ;;
  *) tar --create --format=ustar --sort=name --owner=0 --group=0 --numeric-owner -- * | gzip -n >"$out/$1" ;;
  esac
  echo "$1"
)

archive_of() {
  [[ $2 == windows/* ]] && suffix=zip || suffix=tar.gz
  echo "$1_${version}_${2/\//_}.$suffix"
}

# build OS/ARCH PROGRAM... prints a new directory that holds them and the licence.
build() {
  local into programs=("${@:2}")
  into=$(mktemp -d "$work/build.XXXXXX")
  GOOS=${1%/*} GOARCH=${1#*/} go build -tags grpcnotrace -ldflags "-s -w -X $module/internal/server/version.stamp=$version" \
    -o "$into/" "${programs[@]/#/./cmd/}" || return
  cp LICENSE "$into"
  echo "$into"
}

programs() {
  local files
  [[ $1 != windows/* ]] || scripts/need.sh zip:zip
  files=$(build "$1" kubectl-cleat)
  [[ $1 == windows/* ]] || cp deploy/krew/kubectl_complete-cleat "$files"
  pack "$(archive_of kubectl-cleat "$1")" "$files"
  [[ $1 == linux/* ]] || return 0
  files=$(build "$1" controller node ec2sim)
  mv "$files/controller" "$files/cleat-controller"
  mv "$files/node" "$files/cleat-node"
  pack "$(archive_of cleat "$1")" "$files"
}

manifests() {
  cp -R deploy "$work/deploy"
  sed -i "s/^version: .*/version: ${version#v}/; s/^appVersion: .*/appVersion: $version/" "$work/deploy/chart/Chart.yaml"
  local usual
  usual=$(sed -n 's/^  repository: //p' deploy/chart/values.yaml)
  sed -i "s|^  repository: .*|  repository: ${IMAGE:-$usual}|" "$work/deploy/chart/values.yaml"
  scripts/manifests.sh "$work/deploy"
  sed "1s/.*/# Cleat $version/; 2d" "$work/deploy/kubernetes/base/cleat.yaml" >"$out/cleat.yaml"
  sed "1s/.*/# Cleat $version, as a trial beside the present driver/; 2d" "$work/deploy/kubernetes/trial/cleat.yaml" >"$out/cleat-trial.yaml"
  sed "s|image: $usual:[^ ]*|image: ${IMAGE:-$usual}:$version|" examples/backup-schedule.yaml >"$out/backup-schedule.yaml"
  cp deploy/iam/policy.json "$out/iam-policy.json"
  mkdir "$work/chart"
  mv "$work/deploy/chart" "$work/chart/cleat"
  pack "cleat-${version#v}.tgz" "$work/chart"
}

krew() {
  local platform archive
  sed "s/^  version: .*/  version: $version/; /^#/d" deploy/krew/cleat.yaml
  for platform in "${platforms[@]}"; do
    archive=$(archive_of kubectl-cleat "$platform")
    cat <<END
    - selector:
        matchLabels: { os: ${platform%/*}, arch: ${platform#*/} }
      uri: https://$module/releases/download/$version/$archive
      sha256: "$(sha256sum <"$out/$archive" | cut -c1-64)"
      bin: kubectl-cleat$([[ $platform != windows/* ]] || echo .exe)
END
  done
}

for platform in "${platforms[@]}"; do
  programs "$platform"
done
manifests
krew >"$out/krew-cleat.yaml"
(cd "$out" && sha256sum -- * >"$work/SHA256SUMS")
mv "$out"/* "$work/SHA256SUMS" "$dist"
