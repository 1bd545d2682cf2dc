# One set of build flags everywhere, so that every target shares one compile cache.
export CGO_ENABLED := 0
export GOFLAGS := -trimpath -buildvcs=false
export CLEAT_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/cleat

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null)
LDFLAGS := -X github.com/cleat/cleat/internal/server/version.stamp=$(VERSION)
PKG ?= ./...

.DEFAULT_GOAL := help

.PHONY: help
help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-14s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

# grpcnotrace drops gRPC's debug pages. Their templates make the linker keep every method, 5 MiB on each node.
GO_BUILD = go build -tags grpcnotrace -ldflags '$(LDFLAGS)'

.PHONY: build
build: ## Build the programs into bin/
	$(GO_BUILD) -o bin/ ./cmd/...

# Without root the tools cannot be installed, and would be of no use.
.PHONY: disk-tools
disk-tools:
	@scripts/as-root.sh
	@scripts/need.sh mount:mount:util-linux blkid:util-linux partx:util-linux mkfs.ext4:e2fsprogs mkfs.xfs:xfsprogs mkfs.btrfs:btrfs-progs || ! scripts/as-root.sh test -w /

.PHONY: demo
demo: disk-tools ## Take a volume through its life, against a simulated EC2
	$(GO_BUILD) -o out/demo-bin/ ./cmd/controller ./cmd/node ./tests/demo
	@CLEAT_BIN='$(CURDIR)/out/demo-bin' scripts/as-root.sh out/demo-bin/demo

GO_TEST = CLEAT_BIN='$(CURDIR)/bin' $(if $(filter 1,$(RACE)),CGO_ENABLED=1 go test -race -short,go test) -exec "'$(CURDIR)/scripts/as-root.sh'" -run='$(value RUN)'

# Several packages mostly wait, so more of them run at once than there are processors.
.PHONY: test
test: build disk-tools ## Run the unit, property and sanity tests; RACE=1 adds the race detector, PKG= and RUN= select
	$(if $(filter 1,$(RACE)),@scripts/need.sh gcc:gcc /usr/include/stdlib.h:libc6-dev:glibc-devel)
	@scripts/need.sh strace:strace sfdisk:fdisk:util-linux cryptsetup:cryptsetup-bin:cryptsetup mkfs.minix:util-linux || ! scripts/as-root.sh test -w /
	$(GO_TEST) -p=$$(($$(getconf _NPROCESSORS_ONLN) + 2)) $$(go list $(PKG) | grep -Ev '/tests/(conformance|e2e|footprint|guest|moto|upgrade)(/|$$)')

.PHONY: sanity
sanity: build disk-tools ## Run csi-sanity against the built plugins
	$(GO_TEST) -v ./tests/sanity

.PHONY: histories
histories: ## Check random histories under faults; N= how many, FIRST= the first seed, SEED= replays one, LAG=30s makes reads lag, REPORT= is a file from `kubectl cleat verify`
	go test -v -count=1 -timeout=0 ./tests/history $(if $(SEED),-run=Replay -seed=$(SEED) $(if $(READS),-reads),-histories=$(or $(N),5000) -first=$(or $(FIRST),1)) $(if $(LAG),-lag=$(LAG)) $(if $(REPORT),-report='$(if $(filter /%,$(firstword $(REPORT))),,$(CURDIR)/)$(REPORT)')

.PHONY: moto
moto: build ## Run the controller against moto's EC2 server, and compare the simulator with it
	bin=$$(scripts/conda.sh moto-5.1.22 moto=5.1.22 flask flask-cors) && MOTO_SERVER="$$bin/moto_server" $(GO_TEST) -v ./tests/moto

.PHONY: guest
guest: build disk-tools ## Run the node plugin in a QEMU guest with NVMe disks; RUN= selects some tests
	scripts/guest.sh '$(value RUN)'

.PHONY: bench
bench: ## Measure the controller against a simulated EC2; RUN= selects, PEER= is a second command, ARGS=--help lists more
	$(GO_BUILD) -o out/bench/ ./cmd/controller ./tests/bench
	@CLEAT_BIN='$(CURDIR)/out/bench' scripts/as-root.sh out/bench/bench --run='$(value RUN)' --peer='$(PEER)' $(ARGS)

.PHONY: bench-virtual
bench-virtual: ## Run the life scenarios on the virtual clock, one line each; SEEDS= how many seeds, RUN= selects others
	$(GO_BUILD) -o out/bench/ ./tests/bench
	@CLEAT_BIN='$(CURDIR)/out/bench' out/bench/bench --clock=virtual --compact --seeds=$(or $(SEEDS),5) --run='$(or $(value RUN),life.*)' $(ARGS)

.PHONY: e2e
e2e: ## Run the cluster tests; RUN= selects some by regular expression
	scripts/postgres-image.sh
	scripts/cluster.sh go test -v -count=1 -parallel=64 -timeout=30m -run='$(value RUN)' ./tests/e2e

.PHONY: e2e-bench
e2e-bench: ## Run the benchmarks that need a cluster; BENCH= selects some
	scripts/cluster.sh go test -v -timeout=60m -run='^$$' -bench='$(or $(value BENCH),.)' -benchtime=1x ./tests/e2e

.PHONY: conformance
conformance: ## Run Kubernetes's external storage suite on the test cluster; FOCUS= selects specs by regular expression
	scripts/conformance.sh '$(value FOCUS)'

.PHONY: upgrade-check
upgrade-check: ## Upgrade from the first release to this checkout on the test cluster
	scripts/upgrade-check.sh

.PHONY: footprint
footprint: ## Measure the node plugin's memory on the test cluster
	scripts/cluster.sh go test -v -count=1 ./tests/footprint

.PHONY: cluster
cluster: ## Start the test cluster and a shell in it; ARGS=--help lists options
	go build -o out/cluster/up ./tests/internal/cluster/up
	$(GO_BUILD) -o out/cluster/bin/ ./cmd/kubectl-cleat
	PATH='$(CURDIR)/out/cluster/bin':$$PATH scripts/cluster.sh out/cluster/up $(ARGS)

.PHONY: manifests
manifests: ## Render deploy/kubernetes from the Helm chart
	scripts/manifests.sh

.PHONY: dist
dist: ## Write release archives, manifests and checksums into dist/; PLATFORMS= selects some
	rm -rf dist && scripts/dist.sh dist '$(VERSION)' $(PLATFORMS)

.PHONY: dist-check
dist-check: disk-tools ## Build this machine's release, and try it unpacked
	rm -rf out/dist && scripts/dist.sh out/dist '$(or $(VERSION),v0.0.0)' $$(go env GOOS)/$$(go env GOARCH)
	scripts/dist-check.sh out/dist

# A cache for each checkout: findings cached by another name its files, where their nolint comments may be gone.
.PHONY: lint
lint: export GOLANGCI_LINT_CACHE = $(CLEAT_CACHE)/lint-results/$(firstword $(shell pwd | cksum))
lint: ## Run golangci-lint and go vet, and check that the controller and the kubectl plugin compile for macOS
	bin=$$(scripts/conda.sh lint-2.12.2 golangci-lint=2.12.2) && "$$bin/golangci-lint" run --allow-parallel-runners $(PKG)
	go vet $(PKG)
	GOOS=darwin go vet ./cmd/controller ./cmd/kubectl-cleat

.PHONY: clean
clean: ## Remove what the other targets wrote into the checkout
	rm -rf bin dist out
