#!/usr/bin/env bash
# Builds an image of Debian's PostgreSQL for TestPostgres, once, and links it as out/cluster/postgres.tar.
# It takes the name of the official image, and like that has the programs on its PATH, the user 999, and SIGINT as its stop signal.
set -euo pipefail
cd "$(dirname "$0")/.."
export CLEAT_CACHE=${CLEAT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/cleat}

# Each node imports the image, so it holds only the server, its tools and a shell.
containerfile=$(
  cat <<'END'
ARG BASE_IMAGE
FROM ${BASE_IMAGE} AS packages
RUN mkdir -p /etc/postgresql-common && echo 'create_main_cluster = false' >/etc/postgresql-common/createcluster.conf \
 && apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends -o Dpkg::Options::=--force-confold busybox-static postgresql-15
RUN cd /usr/lib/postgresql/15 && rm -r lib/bitcode lib/llvmjit* && mkdir -p /image/bin /image/etc /image/tmp /image/var/run/postgresql \
 && ldd bin/* lib/*.so | grep -o '[[:space:]]/[^ ]*' | sort -u | xargs cp --dereference --parents --target-directory=/image \
 && cd / && cp --archive --parents usr/lib/postgresql usr/share/postgresql usr/share/zoneinfo /image \
 && cp /bin/busybox /image/bin && chroot /image /bin/busybox --install -s /bin \
 && echo 'postgres:x:999:999::/tmp:/bin/sh' >/image/etc/passwd && chmod 1777 /image/tmp /image/var/run/postgresql
FROM scratch
COPY --from=packages /image /
ENV PATH=/usr/lib/postgresql/15/bin:/bin
STOPSIGNAL SIGINT
END
)
context=$CLEAT_CACHE/postgres-$(sha256sum <<<"$containerfile" | cut -c1-12)

if [[ ! -e $context/postgres.tar ]]; then
  mkdir -p "$context"
  echo "$containerfile" >"$context/Containerfile"
  scripts/cluster.sh scripts/extra-image.sh docker.io/library/postgres:15 "$context" "$context/postgres.tar"
fi
mkdir -p out/cluster
ln -sf "$context/postgres.tar" out/cluster/postgres.tar
