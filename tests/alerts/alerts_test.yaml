# Run these cases with `promtool test rules tests/alerts/alerts_test.yaml`.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - name: a held volume is no failure
    interval: 1m
    input_series:
      - { series: 'cleat_csi_call_duration_seconds_count{method="DeleteVolume", code="FailedPrecondition"}', values: 0+1x60 }
      - { series: 'cleat_csi_call_duration_seconds_count{method="NodeStageVolume", code="FailedPrecondition"}', values: 0+1x60 }
    promql_expr_test:
      - expr: count by (method) (ALERTS{alertname="CleatCallsFailing", alertstate="firing"})
        eval_time: 50m
        exp_samples: [{ labels: '{method="NodeStageVolume"}', value: 1 }]

  - name: a role without the read for health is not critical
    interval: 1m
    input_series:
      - { series: 'aws_ebs_csi_api_request_errors_total{request="DescribeVolumeStatus", code="UnauthorizedOperation"}', values: 0+1x60 }
      - { series: 'aws_ebs_csi_api_request_errors_total{request="AttachVolume", code="UnauthorizedOperation"}', values: 0+1x60 }
    promql_expr_test:
      - expr: count by (request) (ALERTS{alertname="CleatEC2Denied", alertstate="firing"})
        eval_time: 50m
        exp_samples: [{ labels: '{request="AttachVolume"}', value: 1 }]

  - name: each condition has its alert
    interval: 1m
    input_series:
      - { series: 'cleat_volume_condition{volume_id="a", reason="IODisabled"}', values: 1x30 }
      - { series: 'cleat_volume_condition{volume_id="b", reason="IOPerformanceDegraded"}', values: 1x30 }
      - { series: 'cleat_volume_condition{volume_id="c", reason="ReplicationOutOfSync"}', values: 1x30 }
      - { series: 'cleat_volume_condition{volume_id="c", reason="StandbyNotReady"}', values: 1x30 }
      - { series: 'cleat_node_volume_condition{volume_id="d", reason="IOPerformanceStalled"}', values: 1x30 }
      - { series: 'cleat_node_volume_condition{volume_id="e", reason="VolumeIOPSExceeded"}', values: 1x30 }
    promql_expr_test:
      - expr: count by (alertname, volume_id) (ALERTS{volume_id!="", alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="CleatVolumeInaccessible", volume_id="a"}', value: 1 }
          - { labels: '{alertname="CleatVolumeDegraded", volume_id="b"}', value: 1 }
          - { labels: '{alertname="CleatStandbyNotReady", volume_id="c"}', value: 1 }
          - { labels: '{alertname="CleatVolumeStalled", volume_id="d"}', value: 1 }

  - name: overdue backups
    interval: 1m
    input_series:
      - { series: 'kube_cronjob_status_last_schedule_time{namespace="n", cronjob="cleat-backup-daily"}', values: 10x180 }
      - { series: 'kube_cronjob_status_last_successful_time{namespace="n", cronjob="cleat-backup-daily"}', values: 50x180 }
      - { series: 'kube_cronjob_next_schedule_time{namespace="n", cronjob="cleat-backup-daily"}', values: 86410x180 }
      - { series: 'kube_cronjob_status_last_schedule_time{namespace="n", cronjob="cleat-backup-failing"}', values: 100+60x180 }
      - { series: 'kube_cronjob_status_last_successful_time{namespace="n", cronjob="cleat-backup-failing"}', values: 50x180 }
      - { series: 'kube_cronjob_spec_suspend{namespace="n", cronjob="cleat-backup-failing"}', values: 0x180 }
      - { series: 'kube_cronjob_status_last_schedule_time{namespace="n", cronjob="cleat-backup-never-worked"}', values: 10x180 }
      - { series: 'kube_cronjob_next_schedule_time{namespace="n", cronjob="cleat-backup-never-began"}', values: 600x180 }
      - { series: 'kube_cronjob_status_last_schedule_time{namespace="n", cronjob="cleat-backup-suspended"}', values: 10x180 }
      - { series: 'kube_cronjob_spec_suspend{namespace="n", cronjob="cleat-backup-suspended"}', values: 1x180 }
      - { series: 'kube_cronjob_status_last_schedule_time{namespace="n", cronjob="other"}', values: 10x180 }
    promql_expr_test:
      - expr: ALERTS{alertname="CleatBackupOverdue", alertstate="firing"}
        eval_time: 115m
        exp_samples: []
      - expr: count by (cronjob) (ALERTS{alertname="CleatBackupOverdue", alertstate="firing"})
        eval_time: 150m
        exp_samples:
          - { labels: '{cronjob="cleat-backup-failing"}', value: 1 }
          - { labels: '{cronjob="cleat-backup-never-worked"}', value: 1 }
          - { labels: '{cronjob="cleat-backup-never-began"}', value: 1 }
