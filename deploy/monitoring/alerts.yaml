# Prometheus alert rules for Cleat. docs/monitoring.md says how to load them.
groups:
  - name: cleat-controller
    rules:
      - alert: CleatControllerAbsent
        # Every controller exports this gauge from its start.
        expr: absent(cleat_another_controller)
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: No Cleat controller is being scraped.
          description: If none runs, no volume is created, attached or detached. Check the ebs-csi-controller pods, then the scrape configuration.

      - alert: CleatAnotherController
        expr: max(cleat_another_controller) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Cleat refuses to act, because another controller for ebs.csi.aws.com runs.
          description: The controller's log names the other one's namespace. Remove one of the two.

      - alert: CleatEC2Denied
        # Without DescribeVolumeStatus, volumes go on working and only their health is unknown.
        expr: |
          sum by (request, code) (rate(aws_ebs_csi_api_request_errors_total{code=~"UnauthorizedOperation|AuthFailure|NoCredentials|RequestExpired|ExpiredToken|InvalidClientTokenId|SignatureDoesNotMatch"}[10m])) > 0
            unless on (request, code) aws_ebs_csi_api_request_errors_total{request="DescribeVolumeStatus", code="UnauthorizedOperation"}
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: The EC2 call {{ $labels.request }} keeps failing with {{ $labels.code }}.
          description: Check the controller's IAM role and policy. The claim's Events name what is missing.

      - alert: CleatEC2Throttled
        expr: sum by (operation_name) (rate(aws_ebs_csi_api_request_throttles_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: EC2 has been throttling {{ $labels.operation_name }} for 15 minutes.
          description: The limit belongs to the whole account and region. Find the other callers in CloudTrail, or ask AWS to raise it.

      - alert: CleatEC2QueueLong
        expr: sum by (action) (cleat_ec2_queue_depth) > 50
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} calls of {{ $labels.action }} wait for their turn."
          description: Volumes change faster than EC2's rate limit allows, so pods start late. Roll out more slowly, or ask AWS to raise the limit.

      - alert: CleatEC2ReadsLag
        expr: max(cleat_ec2_read_lag_seconds > cleat_ec2_read_lag_floor_seconds)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: EC2's reads have lagged by {{ $value | humanizeDuration }}, which is more than --max-read-staleness.
          description: Cleat allows for it, so volume operations take longer. If this recurs, raise the flag, so that a restarted controller allows for it too.

      - alert: CleatFeatureStopped
        expr: max by (feature) (cleat_feature_stopped) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The feature {{ $labels.feature }} is turned on but cannot run.
          description: The controller's log names the permission that it lacks. For one in Kubernetes, turn the feature on with the chart's value, which also grants it. For an EC2 action, add it to the IAM policy.

      - alert: CleatDetachStuck
        expr: max by (volume_id, instance_id) (aws_ebs_csi_ec2_detach_pending_seconds_total) > 300
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.volume_id }} has been detaching from {{ $labels.instance_id }} for {{ $value | humanizeDuration }}."
          description: Usually something on the instance still holds the disk. The VolumeAttachment's Events have EC2's answer.

      - alert: CleatSilentNodeHoldsVolumes
        expr: max by (state) (cleat_failover_silent_nodes) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} silent nodes still have volumes, and their instances are {{ $labels.state }}."
          description: Their pods cannot move. The Nodes' Events say why. Terminate an instance that is lost.

      - alert: CleatAttachmentDrift
        expr: max by (kind) (cleat_attachment_drift) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: EC2 and Kubernetes disagree about {{ $value }} volumes ({{ $labels.kind }}).
          description: Events name the volumes. Cleat never detaches a stray one, which may be someone's rescue work.

  - name: cleat-volumes
    rules:
      - alert: CleatVolumeInaccessible
        expr: max by (volume_id, claim_namespace, claim, reason) (cleat_volume_condition{reason=~"IODisabled|IOPerformanceStalled|VolumeFailed|VolumeMissing"})
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.volume_id }} of {{ $labels.claim_namespace }}/{{ $labels.claim }} cannot be used: {{ $labels.reason }}."
          description: The claim's Events give the next step. Cleat never enables a volume's I/O again by itself.

      - alert: CleatVolumeDegraded
        expr: max by (volume_id, claim_namespace, claim) (cleat_volume_condition{reason=~"IOPerformanceDegraded|IOPerformanceSeverelyDegraded"})
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "EC2 finds {{ $labels.volume_id }} of {{ $labels.claim_namespace }}/{{ $labels.claim }} slower than it should be."
          description: The cause is in EBS. If it lasts, ask AWS Support, or restore a snapshot to a new claim.

      - alert: CleatStandbyNotReady
        expr: max by (volume_id, claim_namespace, claim) (cleat_volume_condition{reason=~"ReplicationOutOfSync|StandbyNotReady"})
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The Multi-AZ volume {{ $labels.volume_id }} of {{ $labels.claim_namespace }}/{{ $labels.claim }} would not outlive its zone."
          description: Its standby lacks writes, or EC2 would refuse a failover. Take a backup, and keep its pod in the active zone.

  - name: cleat-both
    rules:
      - alert: CleatCallsFailing
        # DeleteVolume answers FailedPrecondition for as long as a volume is held.
        expr: |
          sum by (method) (
            rate(cleat_csi_call_duration_seconds_count{code!="OK"}[10m])
              unless cleat_csi_call_duration_seconds_count{method="DeleteVolume", code="FailedPrecondition"}
          ) / sum by (method) (rate(cleat_csi_call_duration_seconds_count[10m])) > 0.5
        for: 20m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.method }} calls fail."
          description: The Events of the claims and pods that wait start with the cause.

      - alert: CleatQueueFailing
        expr: sum by (queue) (rate(cleat_queue_failures_total[10m])) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Work in the {{ $labels.queue }} queue has been failing for 30 minutes.
          description: The plugin's log names the object and the cause.

      - alert: CleatAutomationCapped
        expr: sum by (automation) (rate(cleat_automation_capped_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.automation }} wants to act more often than its cap allows."
          description: Something keeps undoing Cleat's work, or much broke at once. Find out which before raising --{{ $labels.automation }}-per-minute.

  - name: cleat-node
    rules:
      - alert: CleatNodeNotRegistered
        expr: cleat_node_registered == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Kubelet does not know the node plugin at {{ $labels.instance }}.
          description: No EBS volume can be mounted on that node. The pod's log and /readyz say why.

      - alert: CleatDeadMount
        expr: cleat_dead_mount == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The mount of {{ $labels.volume_id }} is dead under a running pod.
          description: Its filesystem has shut down or its disk is gone. Delete the pod, so that the volume is mounted anew.

      - alert: CleatVolumeStalled
        expr: cleat_node_volume_condition{reason="IOPerformanceStalled"} == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.volume_id }} has requests waiting at {{ $labels.instance }}, and completes none."
          description: Its pods hang in their I/O. Check the volume's status in EC2, and the node's dmesg.

      - alert: CleatAutoGrowCannotHelp
        expr: max by (reason) (cleat_auto_grow_troubled_claims{reason!="AutoGrowReported"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} claims may fill up: {{ $labels.reason }}."
          description: "Find them with: kubectl get events -A --field-selector reason={{ $labels.reason }}"

      - alert: CleatVolumeAtItsLimit
        expr: |
          max by (volume_id, instance_id) (rate(aws_ebs_csi_exceeded_iops_seconds_total[10m])) > 0.5
            or max by (volume_id, instance_id) (rate(aws_ebs_csi_exceeded_tp_seconds_total[10m])) > 0.5
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.volume_id }} is held back by its IOPS or throughput {{ $value | humanizePercentage }} of the time."
          description: Raise them with a VolumeAttributesClass.

      - alert: CleatInstanceAtItsEBSLimit
        expr: |
          max by (instance_id) (rate(aws_ebs_csi_ec2_exceeded_iops_seconds_total[10m])) > 0.5
            or max by (instance_id) (rate(aws_ebs_csi_ec2_exceeded_tp_seconds_total[10m])) > 0.5
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.instance_id }} is held back by its EBS bandwidth {{ $value | humanizePercentage }} of the time."
          description: A faster volume will not help. Spread the pods, or use a larger instance type.

  # These series are kube-state-metrics'.
  - name: cleat-backups
    rules:
      - alert: CleatBackupOverdue
        # The last run has not succeeded, or the next has not started. Both hold for any schedule.
        expr: |
          (
            (
              max by (namespace, cronjob) (kube_cronjob_status_last_schedule_time{cronjob=~"cleat-(trial-)?backup-.*"})
                unless max by (namespace, cronjob) (kube_cronjob_status_last_successful_time >= kube_cronjob_status_last_schedule_time)
            )
            or max by (namespace, cronjob) (kube_cronjob_next_schedule_time{cronjob=~"cleat-(trial-)?backup-.*"}) < time()
          )
          unless max by (namespace, cronjob) (kube_cronjob_spec_suspend) == 1
        for: 2h
        labels: { severity: warning }
        annotations:
          summary: The backup of {{ $labels.namespace }}/{{ $labels.cronjob }} is two hours overdue.
          description: "Read its last Job's log, and see: kubectl cleat backups -n {{ $labels.namespace }} -o wide"
