name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  conformance:
    uses: ./.github/workflows/conformance.yml

  image:
    needs: [ci, conformance]
    runs-on: ubuntu-24.04
    outputs:
      repository: ${{ steps.name.outputs.repository }}
    permissions:
      contents: read
      packages: write
      id-token: write # to sign
      attestations: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Name the image, in lower case
        id: name
        run: echo "repository=ghcr.io/${GITHUB_REPOSITORY,,}" >>"$GITHUB_OUTPUT"
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - uses: docker/build-push-action@v6
        id: push
        with:
          context: .
          platforms: linux/amd64,linux/arm64
          build-args: VERSION=${{ github.ref_name }}
          tags: ${{ steps.name.outputs.repository }}:${{ github.ref_name }}
          push: true
          provenance: mode=max
          sbom: true
      # BuildKit's provenance and SBOM are in the index, so the signature over its digest covers them too.
      - name: Sign the image's provenance
        uses: actions/attest@v4
        with:
          subject-name: ${{ steps.name.outputs.repository }}
          subject-digest: ${{ steps.push.outputs.digest }}
          push-to-registry: true
          create-storage-record: false # only an organization's repository can

  # After the image, which the manifests and the chart name.
  archives:
    needs: image
    runs-on: ubuntu-24.04
    env:
      IMAGE: ${{ needs.image.outputs.repository }}
    permissions:
      contents: write
      id-token: write # to sign
      attestations: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      # A new package is private. Make it public in its settings, and run this job again.
      - name: Check that anyone can pull the image
        run: docker manifest inspect "$IMAGE:$GITHUB_REF_NAME"
      - run: make disk-tools dist VERSION="$GITHUB_REF_NAME"
      - run: scripts/dist-check.sh dist
      - run: scripts/dist-sbom.sh dist
      - name: Sign every file's provenance
        uses: actions/attest@v4
        id: provenance
        with:
          subject-path: dist/*
      - name: Sign the archives' SBOM
        uses: actions/attest@v4
        with:
          subject-path: |
            dist/*.tar.gz
            dist/*.zip
          sbom-path: dist/sbom.spdx.json
      - run: cp "$BUNDLE" dist/provenance.sigstore.json
        env:
          BUNDLE: ${{ steps.provenance.outputs.bundle-path }}
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes --prerelease=${{ contains(github.ref_name, '-') }}
        env:
          GH_TOKEN: ${{ github.token }}
