# Backs up the StatefulSet of postgres.yaml every hour, and keeps the last 48 backups. Apply it in that set's namespace,
# with the image that your Cleat runs. The chart's value backupSchedules makes the same objects.
#
# Keep the prefix cleat-backup- in the names. Cleat's admission policies hold such an account to the labels and the
# VolumeGroupSnapshots of backups, and the alert for an overdue backup watches such a CronJob.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cleat-backup-postgres
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: cleat-backup-postgres
rules:
  - { apiGroups: [apps], resources: [statefulsets], resourceNames: [postgres], verbs: [get] }
  # A group snapshot selects its claims by a label.
  - { apiGroups: [""], resources: [persistentvolumeclaims], verbs: [list, patch] }
  - { apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshots], verbs: [list, create, delete] }
  - { apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [list] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: cleat-backup-postgres
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: cleat-backup-postgres }
subjects:
  - { kind: ServiceAccount, name: cleat-backup-postgres }
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: cleat-backup-postgres
  labels: { app: cleat-backup }
spec:
  schedule: "17 * * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 1 # each run takes a new backup
      template:
        metadata:
          labels: { app: cleat-backup }
        spec:
          serviceAccountName: cleat-backup-postgres
          restartPolicy: Never
          nodeSelector: { kubernetes.io/os: linux }
          containers:
            - name: backup
              image: ghcr.io/cleat/cleat:v0.1.0
              imagePullPolicy: IfNotPresent
              command: [/usr/local/bin/kubectl-cleat]
              args: [backup, sts/postgres, --keep=48, --series=postgres, --class=postgres]
              terminationMessagePolicy: FallbackToLogsOnError
              resources:
                requests: { cpu: 10m, memory: 40Mi }
                limits: { memory: 256Mi }
              securityContext:
                runAsNonRoot: true
                runAsUser: 1000
                allowPrivilegeEscalation: false
                capabilities: { drop: [ALL] }
                readOnlyRootFilesystem: true
                seccompProfile: { type: RuntimeDefault }
