#!/usr/bin/env bash
# Boots Debian's cloud kernel under QEMU, with no network, and runs tests/guest in it against bin/node.
# Usage: guest.sh [TEST-PATTERN]
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PATH:/usr/sbin:/sbin
cache=${CLEAT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/cleat}

if [[ $(uname -m) != x86_64 ]] || ! grep -qs '^ID=debian$' /etc/os-release; then
  echo "The guest is made of this machine's packages, so it needs Debian on x86-64. A debian:12 container will do." >&2
  exit 1
fi
scripts/need.sh qemu-system-x86_64:qemu-system-x86 busybox:busybox-static

# The kernel is unpacked, never installed.
kernel=$cache/guest-kernel
if [[ ! -e $kernel/.complete ]]; then
  rm -rf "$kernel" && mkdir -p "$kernel"
  download() (cd "$kernel" && apt-get -qq download "$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ { print $2 }')")
  download || { scripts/as-root.sh apt-get update -qq && download; }
  dpkg-deb -x "$kernel"/*.deb "$kernel" && rm "$kernel"/*.deb
  touch "$kernel/.complete"
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root
mkdir -p "$root"/{bin,dev,etc,modules,proc,sys,tmp}

# Adds a module after those that it depends on.
add_module() {
  [[ -e $root/modules/$1 ]] && return
  local file dependency
  file=$(find "$kernel" -name "${1//[-_]/[-_]}.ko*" -print -quit)
  case $file in
    "") return ;; # built in
    *.xz) busybox xzcat "$file" >"$root/modules/$1" ;;
    *) cp "$file" "$root/modules/$1" ;;
  esac
  for dependency in $(grep -aoP 'depends=\K[\w,-]*' "$root/modules/$1" | tr , ' '); do add_module "$dependency"; done
  echo "$1" >>"$root/modules/order"
}
for module in xfs btrfs virtio_pci virtio_blk nvmet-tcp nvme-tcp; do add_module $module; done

for tool in busybox mount blkid mkfs.ext3 mkfs.ext4 e2fsck resize2fs mkfs.xfs xfs_growfs btrfs; do
  cp "$(command -v $tool)" "$root/bin/$tool"
  [[ $tool == busybox ]] && continue # It is static.
  ldd "$root/bin/$tool" | awk '{ for (i = 1; i <= NF; i++) if ($i ~ /^\//) print $i }' | xargs -r cp --parents -t "$root"
done
cp /etc/mke2fs.conf "$root/etc/"
ln -s /proc/self/mounts "$root/etc/mtab"
cp tests/guest/init.sh "$root/init"
cp bin/node "$root/bin/"
go test -c -ldflags=-s -o "$root/bin/guest.test" ./tests/guest
printf %s "${1:-}" >"$root/etc/pattern"
(cd "$root" && find . | busybox cpio -o -H newc 2>/dev/null) >"$work/initrd"

# The guest plugs these in by itself: its second serial port is QEMU's own monitor.
cd "$work"
truncate -s 1G disk{1..20} btrfs
mkfs.btrfs -q btrfs >/dev/null
cp --sparse=always btrfs btrfs-copy
# The I/O timeout is long, as on AWS's images. Resetting a controller whose disk is stalled would hang QEMU.
timeout --foreground --kill-after=10s 20m qemu-system-x86_64 -accel tcg -machine pc -cpu qemu64,+rdrand -smp 1 -m 768 \
  -nodefaults -no-user-config -nic none -display none -no-reboot \
  -kernel "$kernel"/boot/vmlinuz-* -initrd initrd -append 'console=ttyS0 loglevel=1 panic=-1 mitigations=off cryptomgr.notests nvme_core.io_timeout=3600' \
  -qmp unix:monitor,server=on,wait=off -serial file:/dev/stdout -serial unix:monitor,reconnect=1 \
  2>qemu.log </dev/null | sed -u 's/\r$//' | tee console || true

# QEMU exits 0 after a failed test, and after a panic.
grep -qx 'guest: passed' console || {
  grep -v 'aio failed' qemu.log | tail -20 >&2
  exit 1
}
