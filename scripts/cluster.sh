#!/usr/bin/env bash
# Installs and builds what the test cluster needs, then runs a command as root with it at hand.
# Usage: cluster.sh COMMAND...
set -euo pipefail
cd "$(dirname "$0")/.."
export CLEAT_CACHE=${CLEAT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/cleat}
export PATH=$PATH:/usr/sbin:/sbin
mkdir -p "$CLEAT_CACHE/cluster" out/cluster

as_root=()
((EUID == 0)) || as_root=(sudo --preserve-env env "HOME=$HOME")

exec 9>"$CLEAT_CACHE/cluster/lock" # checkouts share the cache
flock 9
scripts/need.sh runc:runc /usr/lib/cni/ptp:containernetworking-plugins \
  /usr/share/doc/busybox-static:busybox-static buildah:buildah debootstrap:debootstrap ip:iproute2 iptables:iptables \
  mkfs.ext4:e2fsprogs mkfs.xfs:xfsprogs # the stand-in for aws-ebs-csi-driver formats with this machine's tools
# Installing these two would start them as services, so their packages are only unpacked.
daemons=$CLEAT_CACHE/cluster/daemons
PATH=$PATH:$daemons/usr/bin
if ! command -v etcd >/dev/null || ! command -v containerd >/dev/null; then
  command -v apt-get >/dev/null || { echo "Install etcd and containerd, then try again." >&2 && exit 1; }
  echo "Unpacking etcd and containerd" >&2
  rm -rf "$daemons" "$daemons.new" && mkdir "$daemons.new"
  "${as_root[@]}" apt-get update -qq
  (cd "$daemons.new" && apt-get download -qq etcd-server containerd && for deb in *.deb; do dpkg --extract "$deb" . && rm "$deb"; done)
  mv "$daemons.new" "$daemons"
fi
version=${CLEAT_KUBERNETES:-1.34.3}
PATH=$(scripts/conda.sh "kubernetes-$version" kubernetes-{server,node,client}="$version"):$PATH
PATH=$(scripts/helm.sh):$PATH

sidecars=$(cksum <tools/sidecars/go.mod)
if [[ $(cat "$CLEAT_CACHE/sidecars/.built" 2>/dev/null) != "$sidecars" ]]; then
  echo "Building the sidecars, which takes minutes the first time" >&2
  go -C tools/sidecars build -ldflags='-s -w' -o "$CLEAT_CACHE/sidecars/" tool
  echo "$sidecars" >"$CLEAT_CACHE/sidecars/.built"
fi
go list -deps ./cmd/... >/dev/null # the image is built with no module proxy

CLEAT_IMAGE=$PWD/out/cluster/cleat.tar
CLEAT_IMAGE_STORE=$("${as_root[@]}" env "PATH=$PATH" unshare --mount scripts/cluster-images.sh "$CLEAT_IMAGE")
snapshot_api=github.com/kubernetes-csi/external-snapshotter/client/v8
go -C tools/sidecars mod download $snapshot_api
CLEAT_SNAPSHOT_CRDS=$(go -C tools/sidecars list -m -f '{{.Dir}}' $snapshot_api)/config/crd
exec 9>&-

go build -tags grpcnotrace -ldflags='-s -w' -o out/cluster/bin/ ./cmd/kubectl-cleat
PATH=$PWD/out/cluster/bin:$PATH

export CLEAT_IMAGE CLEAT_IMAGE_STORE CLEAT_SNAPSHOT_CRDS CLEAT_CHECKOUT=$PWD
exec "${as_root[@]}" env "PATH=$PATH" "$@"
