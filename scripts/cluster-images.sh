#!/usr/bin/env bash
# Makes the test cluster's images with no container registry; cluster.sh runs it.
# Builds the Dockerfile into ARCHIVE, and prints the path of a containerd store that holds all other images.
# Usage: cluster-images.sh ARCHIVE
set -euo pipefail
archive=$1
cache=$CLEAT_CACHE/cluster
exec 3>&1 >&2

work=$(mktemp -d "$cache/work.XXXXXX")
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf --one-file-system "$work"' EXIT
mount -t tmpfs tmpfs /var/tmp # buildah's scratch files

buildah() { command buildah --root "$cache/buildah" --runroot "$cache/buildah-run" --storage-driver overlay "$@"; }
digest() { sha256sum | cut -c1-12; }

# image NAME DIRECTORY [CONFIG-FLAG...]
image() {
  local container
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$2" / >/dev/null
  buildah config "${@:3}" "$container"
  buildah commit --quiet --rm "$container" "$1" >/dev/null
}

make_base() {
  buildah inspect --type image localhost/debian:12 &>/dev/null && return
  echo "Making a Debian base image, once"
  debootstrap --variant=minbase bookworm "$work/debian" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} >"$work/log" || { tail "$work/log" && false; }
  rm -rf "$work"/debian/var/cache/apt/archives/*.deb
  image localhost/debian:12 "$work/debian" --env PATH=/usr/local/go/bin:/usr/sbin:/usr/bin
}

# The base also stands in for the Go image: this machine's toolchain and caches are mounted into it.
build() {
  buildah build --layers --pull-never --isolation chroot \
    --build-arg BASE_IMAGE=localhost/debian:12 --build-arg GO_IMAGE=localhost/golang:local \
    --volume "$(go env GOROOT):/usr/local/go:ro" --volume "$(go env GOMODCACHE):/host/mod" \
    --volume "$(go env GOCACHE):/host/build" "$@" . &>"$work/log" || { cat "$work/log" && false; }
}

make_cleat() {
  local sources container
  sources=$(find Dockerfile go.mod go.sum scripts/image-root.sh cmd internal pkg -type f ! -name '*_test.go' | sort | xargs sha256sum | digest)
  [[ -e $archive && $(cat "$archive.sources" 2>/dev/null) == "$sources" ]] && return
  make_base
  if ! buildah inspect --type image localhost/golang:local &>/dev/null; then
    container=$(buildah from localhost/debian:12)
    buildah config --env GOMODCACHE=/host/mod --env GOCACHE=/host/build --env GOPROXY=off "$container"
    buildah commit --quiet --rm "$container" localhost/golang:local >/dev/null
  fi
  echo "Building the image"
  build --target tools --tag localhost/cleat-tools # a tag keeps these layers from the pruning below
  build --tag localhost/cleat:e2e
  buildah push --quiet localhost/cleat:e2e "docker-archive:$work/cleat.tar:localhost/cleat:e2e"
  mv "$work/cleat.tar" "$archive"
  echo "$sources" >"$archive.sources"
  buildah rmi localhost/cleat:e2e >/dev/null
  buildah rm --all >/dev/null # what an interrupted build left would fail the pruning
  buildah rmi --prune >/dev/null
}

# store NAME DIRECTORY [CONFIG-FLAG...]
store() {
  image "$@"
  buildah push --quiet "$1" "docker-archive:$work/image.tar:$1"
  ctr --address "$work/containerd.sock" --namespace k8s.io images import "$work/image.tar" >/dev/null
  buildah rmi "$1" >/dev/null
  rm "$work/image.tar"
}

# The images take their published names, so that manifests and examples run as they are, and a
# manifest that names another version than tools/sidecars builds does not start.
make_store() {
  local program version applet
  echo "Unpacking the sidecars' images, once"
  printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n' >"$work/config.toml"
  containerd --config "$work/config.toml" --root "$work/store" --state "$work/state" --address "$work/containerd.sock" &>"$work/containerd.log" &

  mkdir -p "$work"/busybox/{bin,tmp}
  chmod 1777 "$work/busybox/tmp"
  cp /bin/busybox "$work/busybox/bin/"
  for applet in $(/bin/busybox --list | grep -vx busybox); do
    ln -s busybox "$work/busybox/bin/$applet"
  done
  store docker.io/library/busybox:1.37 "$work/busybox" --env PATH=/bin --cmd sh
  store localhost/pause:e2e "$work/busybox" --entrypoint '["/bin/sleep", "2147483647"]'

  for program in "$CLEAT_CACHE"/sidecars/*; do
    version=$(go version -m "$program" | awk '$1 == "mod" { print $3 }')
    install -D "$program" "$work/${program##*/}/${program##*/}"
    store "registry.k8s.io/sig-storage/${program##*/}:$version" "$work/${program##*/}" --entrypoint "[\"/${program##*/}\"]"
  done
  kill %%
  wait
  mv "$work/store" "$1"
}

store=$cache/store-$({ cat tools/sidecars/go.mod && declare -f make_store && containerd --version; } | digest)
[[ -d $store ]] || make_store "$store"
make_cleat
echo "$store" >&3
