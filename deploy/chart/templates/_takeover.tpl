{{/* What lets the values of aws-ebs-csi-driver's chart work here. values-check.yaml runs these, and describes FINDINGS. */}}

{{/* Takes (list FINDINGS PATH VALUE KEY KNOWN-KEYS), for a value that values.yaml lacks. */}}
{{- define "cleat.checkUnknown" }}
{{- $findings := first . }}{{ $path := index . 1 }}{{ $value := index . 2 }}{{ $key := index . 3 }}
{{- $usualPath := regexReplaceAll `^additionalDaemonSets\.[^.]+` $path "node" }}
{{- $ownHealth := "the plugins serve their own health checks" }}{{ $registers := "the node plugin registers itself" }}
{{- $withoutEffect := dict
  "sidecars.livenessProbe" $ownHealth
  "sidecars.nodeDriverRegistrar" $registers
  "node.probeDirVolume" $registers
  "sidecars.volumemodifier" "volumes are modified through a VolumeAttributesClass"
  "sidecars.metadataLabeler" "Cleat has no labeler"
  "helmTester" "`kubectl cleat verify` tests an install"
  "node.enableWindows" "Cleat has no plugin for Windows nodes" }}
{{- $refused := dict
  "fips" "Cleat is not built with a validated FIPS 140 module. If FIPS endpoints and algorithms are enough, set AWS_USE_FIPS_ENDPOINT=true and GODEBUG=fips140=on in controller.env and node.env"
  "controller.volumeModificationFeature" "annotations on claims would be ignored, so use a VolumeAttributesClass and remove it"
  "node.windowsHostProcess" "Cleat has no plugin for Windows nodes. If no pod there needs an EBS volume, remove it" }}
{{- /* The first two are an umbrella chart's. The rest do nothing in that chart either. */}}
{{- $silent := list "global" "enabled" "fullnameOverride" "controller.nameOverride" "a1CompatibilityDaemonSet"
  "enableVolumeResizing" "enableVolumeScheduling" "enableVolumeSnapshot" }}
{{- $off := or (not $value) (eq (toJson $value) `{"enabled":false}`) }}
{{- if hasKey $withoutEffect $usualPath }}
  {{- if not $off }}{{ $_ := set $findings.notes $path (print "has no effect: " (get $withoutEffect $usualPath)) }}{{ end }}
  {{- if and (eq $path "sidecars.metadataLabeler") (kindIs "map" $value) }}{{ $_ := set $findings "labeler" $value.enabled }}{{ end }}
{{- else if not (or (has $usualPath $silent) (and $off (hasKey $refused $usualPath))) }}
  {{- $reason := get $refused $usualPath | default (include "cleat.didYouMean" (list $key (last .))) }}
  {{- if and (not $reason) (eq $path $key) }}
    {{- /* That chart once had these at the top, where it now ignores them. */}}
    {{- range list "node" "controller" }}{{ if hasKey (get $findings.defaults .) $key }}{{ $reason = printf "did you mean %s.%s?" . $key }}{{ end }}{{ end }}
  {{- end }}
  {{- $_ := set $findings.problems $path (print "is not supported" (and $reason (print ": " $reason))) }}
{{- end }}
{{- end }}

{{/* Takes (list KEY KNOWN-KEYS). */}}
{{- define "cleat.didYouMean" }}
{{- $typed := regexReplaceAll "[^a-z0-9]" (first . | lower) "" }}
{{- range last . }}{{ if eq (lower . | replace "_" "") $typed }}did you mean {{ . }}?{{ end }}{{ end }}
{{- end }}

{{/* Annotations also hold the templates of Vault and others. Helm's name one of its objects, or open with a text or a function that it has. */}}
{{- define "cleat.isHelmTemplate" }}
{{- $opening := regexFind `(?s)\{\{.*?\}\}` . }}
{{- $ofVault := regexMatch `^\{\{-?\s*((with|range)\s+)?(\$\w+\s*:=\s*)?(secrets?|pkiCert)\s` $opening }}
{{- $namesObject := regexMatch `(?s)\{\{.*\.(Values|Release|Chart|Capabilities|Template|Files)\b` . }}
{{- $callsHelm := regexMatch `^\{\{-?[\s(]*(["\x60]|(include|template|tpl|lookup|printf?|now|date|rand[A-Z]\w*|uuidv4|default|quote|upper|lower|b64enc|sha256sum)\b)` $opening }}
{{- if and (not $ofVault) (or $namesObject $callsHelm) }}true{{ end }}
{{- end }}

{{/* Takes (list $ FINDINGS). The three values that are templates there. */}}
{{- define "cleat.expandTemplates" }}
{{- $ := first . }}{{ $notes := (last .).notes }}{{ $controller := $.Values.controller }}
{{- $_ := set $controller "k8sTagClusterId" (tpl (toString $controller.k8sTagClusterId) $ | trim) }}
{{- range $path, $annotations := dict "podAnnotations" $controller.podAnnotations "serviceAccount.annotations" $controller.serviceAccount.annotations }}
  {{- range $key, $value := $annotations }}
    {{- if not (and (kindIs "string" $value) (contains "{{" (print $key $value))) }}
    {{- else if include "cleat.isHelmTemplate" (print $key $value) }}
      {{- $_ = set (unset $annotations $key) (tpl $key $) (tpl $value $) }}
    {{- else }}
      {{- $_ = set $notes (printf "controller.%s.%s" $path $key) "does not look like a template of Helm's, so it stays as typed" }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ FINDINGS). A repository and a tag must belong together, and values often name only one of them. */}}
{{- define "cleat.chooseImages" }}
{{- $ := first . }}{{ $findings := last . }}{{ $defaults := $findings.defaults }}
{{- $image := $.Values.image }}
{{- if regexMatch `^(public\.ecr\.aws/ebs-csi-driver|(k8s\.gcr|registry\.k8s)\.io/provider-aws)/aws-ebs-csi-driver$` (toString $image.repository) }}
  {{- $_ := set (set $image "repository" $defaults.image.repository) "tag" "" }}
  {{- $_ = set $findings.notes "image" "names the image of aws-ebs-csi-driver, so the chart's own is used" }}
{{- else if hasSuffix "aws-ebs-csi-driver" (toString $image.repository) }}
  {{- $_ := set $findings.problems "image.repository" "names the image of aws-ebs-csi-driver: name Cleat's, and check image.tag" }}
{{- else if and (regexMatch `^v1\.[0-9]{2,}\.` (toString $image.tag)) (hasPrefix "v0." $.Chart.AppVersion) }}
  {{- $own := eq $image.repository $defaults.image.repository }}
  {{- if $own }}{{ $_ := set $image "tag" "" }}{{ end }}
  {{- $_ := set $findings.notes "image.tag" (print "looks like a version of aws-ebs-csi-driver" (ternary ", so the chart's own is used" ": check that Cleat's image has that tag" $own)) }}
{{- end }}
{{- with $image.containerRegistry }}
  {{- $_ := set $findings.notes "image.containerRegistry" "must also serve Cleat's image and its sidecars', which are not those of aws-ebs-csi-driver" }}
{{- end }}
{{- range $name, $sidecar := $.Values.sidecars }}
  {{- $image := $sidecar.image }}{{ $usual := (get $defaults.sidecars $name).image }}{{ $path := printf "sidecars.%s.image" $name }}
  {{- $ofAWS := print "public.ecr.aws/csi-components/csi-" $name }}
  {{- $isUsual := eq $image.repository $usual.repository }}
  {{- /* Old defaults of that chart. Versions before these lack a flag that this one passes, or a default that it relies on. */}}
  {{- $oldest := get (dict "provisioner" "5.0" "resizer" "1.13" "snapshotter" "5.0" "attacher" "4.10") $name }}
  {{- $version := regexFind `^v?[0-9]+\.[0-9]+` (toString $image.tag) }}
  {{- $unusable := or (eq (toString $image.tag) $usual.tag) (and $version (semverCompare (print "<" $oldest) $version)) }}
  {{- $retired := regexMatch `^(public\.ecr\.aws/eks-distro|k8s\.gcr\.io)/` (toString $image.repository) }}
  {{- if or (and $retired $unusable) (and $isUsual (contains "-eks-" (toString $image.tag))) }}
    {{- $_ := mergeOverwrite $image (pick $usual "repository" "tag") }}
    {{- $_ = set $findings.notes $path "names an image from a repository that is no longer updated, so the chart's own is used" }}
  {{- else if and $isUsual (contains "-eksbuild." (toString $image.tag)) }}
    {{- $_ := set $image "repository" $ofAWS }}
  {{- else if and (eq $image.repository $ofAWS) (eq (toString $image.tag) $usual.tag) }}
    {{- $_ := set $image "repository" $usual.repository }}
  {{- end }}
  {{- if not (has $name (include "cleat.sidecars" $ | splitList " ")) }}
  {{- else if ne (toString $image.tag) $usual.tag }}
    {{- $_ := set $findings.notes $path (printf "has the tag %v, and Cleat is tested with %s%s" $image.tag $usual.tag (ternary ". Group snapshots need v8.7" "" (eq $name "snapshotter"))) }}
  {{- else if ne $image.repository $usual.repository }}
    {{- $_ := set $findings.notes $path (printf "names no other tag, so %s must have %s" $image.repository $usual.tag) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ FINDINGS). Values that do not do there what they seem to. */}}
{{- define "cleat.keepBehaviour" }}
{{- $ := first . }}{{ $findings := last . }}{{ $notes := $findings.notes }}
{{- $controller := $.Values.controller }}{{ $node := $.Values.node }}{{ $sidecars := $.Values.sidecars }}
{{- if not $node.priorityClassName }}
  {{- $_ := set $notes "node.priorityClassName" "is empty, so the node plugin has no priority. aws-ebs-csi-driver's chart takes that for system-node-critical" }}
{{- end }}
{{- if eq (toString $node.volumeAttachLimit) "0" }}
  {{- if ge (int $node.reservedVolumeAttachments) 0 }}
    {{- $_ := set $node "volumeAttachLimit" -1 }}
  {{- else }}
    {{- $_ := set $notes "node.volumeAttachLimit" "is 0, so nodes report no limit. aws-ebs-csi-driver's chart takes 0 for -1, which works the limit out" }}
  {{- end }}
{{- end }}
{{- if eq (toString $node.reservedVolumeAttachments) "0" }}
  {{- if gt (int $node.volumeAttachLimit) 0 }}
    {{- $_ := set $node "reservedVolumeAttachments" -1 }}
  {{- else }}
    {{- $_ := set $notes "node.reservedVolumeAttachments" "is 0, so no slot is reserved. aws-ebs-csi-driver's chart takes 0 for -1, which reserves those in use" }}
  {{- end }}
{{- end }}
{{- if and (not $sidecars.resizer.leaderElection.enabled) (gt (int $controller.replicaCount) 1) }}
  {{- $_ := set $sidecars.resizer.leaderElection "enabled" true }}
  {{- $_ := set $notes "sidecars.resizer.leaderElection.enabled" "has no effect with more than one replica" }}
{{- end }}
{{- if and $sidecars.attacher.additionalArgs (not $sidecars.attacher.enabled) }}
  {{- $_ := set $notes "sidecars.attacher.additionalArgs" "has no effect: attaching is built in, unless sidecars.attacher.enabled is true" }}
{{- end }}
{{- if and $.Values.volumeSnapshotClasses (not (include "cleat.hasSnapshots" $)) }}
  {{- $_ := set $notes "volumeSnapshotClasses" "are left out, since Helm sees no snapshot API: install its CRDs, or set sidecars.snapshotter.forceEnable" }}
{{- end }}
{{- if and (get $findings "labeler") (contains "metadata-labeler" (toString $node.metadataSources)) }}
  {{- $_ := set $findings.problems "sidecars.metadataLabeler" "is not supported, and node.metadataSources would read labels that nobody updates: remove both, and set node.reservedVolumeAttachments if the nodes cannot reach the metadata service" }}
{{- end }}
{{- if include "cleat.sharesAccount" $ }}
  {{- if $node.serviceAccount.create }}{{ $_ := merge $controller.serviceAccount.annotations $node.serviceAccount.annotations }}{{ end }}
  {{- $_ := set $notes "node.serviceAccount.name" "is also the controller's, so every node has the controller's rights: give it another name" }}
{{- end }}
{{- /* There the node plugin gets the controller's envFrom. It needs no credentials, so here it gets no Secret of that. */}}
{{- if not $node.envFrom }}
  {{- range $controller.envFrom }}
    {{- if hasKey . "secretRef" }}
      {{- $_ := set $notes "controller.envFrom" "gives no Secret to the node plugin: name any that it needs in node.envFrom" }}
    {{- else }}
      {{- $_ := set $node "envFrom" (append $node.envFrom .) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ PROBLEMS). enableWindows is on by default there, so only the cluster can tell whether it is in use. */}}
{{- define "cleat.checkWindows" }}
{{- $ := first . }}{{ $problems := last . }}
{{- if $.Release.IsUpgrade }}
  {{- with lookup "apps/v1" "DaemonSet" (include "cleat.namespace" (list $ "node")) "ebs-csi-node-windows" | dig "status" "desiredNumberScheduled" 0 }}
    {{- $_ := set $problems "node.enableWindows" (printf "is not supported: Cleat has no plugin for Windows nodes, and the upgrade would remove it from %v. If no pod there needs an EBS volume, set it to false" .) }}
  {{- end }}
{{- end }}
{{- end }}
