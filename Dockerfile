# Both plugins, the filesystem tools, and the kubectl plugin for scheduled backups; for linux/amd64 and linux/arm64.
ARG GO_IMAGE=docker.io/library/golang:1.26
ARG BASE_IMAGE=docker.io/library/debian:12-slim

FROM ${BASE_IMAGE} AS tools
RUN apt-get update \
 && apt-get install --yes --no-install-recommends btrfs-progs ca-certificates e2fsprogs xfsprogs
COPY scripts/image-root.sh /
RUN /image-root.sh /image

FROM --platform=${BUILDPLATFORM} ${GO_IMAGE} AS build
ARG TARGETARCH
ARG VERSION
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/go/pkg/mod --mount=type=cache,target=/root/.cache/go-build \
    CGO_ENABLED=0 GOARCH=${TARGETARCH} go build -trimpath -buildvcs=false -tags grpcnotrace \
      -ldflags "-s -w -X github.com/cleat/cleat/internal/server/version.stamp=${VERSION}" \
      -o /out/ ./cmd/controller ./cmd/node ./cmd/kubectl-cleat

FROM scratch
COPY --from=tools /image /
COPY --from=build /out/controller /usr/bin/cleat-controller
COPY --from=build /out/node /usr/bin/cleat-node
COPY --from=build /out/kubectl-cleat /usr/local/bin/kubectl-cleat
COPY LICENSE /usr/share/doc/cleat/copyright
LABEL org.opencontainers.image.title=cleat \
      org.opencontainers.image.source=https://github.com/cleat/cleat \
      org.opencontainers.image.licenses=Apache-2.0
ENV PATH=/usr/sbin:/usr/bin:/usr/local/bin
ENTRYPOINT ["/usr/bin/cleat-controller"]
