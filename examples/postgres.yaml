# PostgreSQL with its data and its write-ahead log on separate volumes. First give it a password:
#   kubectl create secret generic postgres --from-literal=password=CHANGE-ME
# The last object needs the group snapshot CRDs and snapshot-controller in the cluster.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: postgres
  annotations:
    # For a week after a claim is deleted, `kubectl cleat undelete` can bring it back.
    ebs.csi.aws.com/deletion-hold: 7d
provisioner: ebs.csi.aws.com
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  type: gp3
  encrypted: "true"
  csi.storage.k8s.io/fstype: xfs
  # A standby in a second zone, to which the pod can move. Remove this line if your nodes are all in one zone.
  configurationType: multi-az-1
---
apiVersion: v1
kind: Service
metadata:
  name: postgres
spec:
  clusterIP: None
  selector:
    app: postgres
  ports:
    - name: postgres
      port: 5432
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgres
spec:
  serviceName: postgres
  replicas: 1
  selector:
    matchLabels:
      app: postgres
  template:
    metadata:
      labels:
        app: postgres
    spec:
      automountServiceAccountToken: false
      # Time for the checkpoint of a clean shutdown.
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        # Otherwise each mount makes the data directory writable by its group, which PostgreSQL refuses.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: postgres
          image: postgres:15
          command:
            - sh
            - -ec
            - |
              if [ ! -s "$PGDATA/PG_VERSION" ]; then
                initdb --waldir=/var/lib/postgresql/wal/pg_wal --data-checksums --encoding=UTF8 \
                  --auth-local=peer --auth-host=scram-sha-256 --pwfile=/etc/postgres/password
                echo 'host all all all scram-sha-256' >>"$PGDATA/pg_hba.conf"
              fi
              exec postgres -c 'listen_addresses=*'
          env:
            - name: PGDATA
              value: /var/lib/postgresql/data/pgdata
          ports:
            - name: postgres
              containerPort: 5432
          # There is no liveness probe, since a restart would only begin a long recovery again.
          readinessProbe:
            exec:
              command: [pg_isready, --quiet]
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /var/lib/postgresql/data
            - name: wal
              mountPath: /var/lib/postgresql/wal
            - name: password
              mountPath: /etc/postgres
              readOnly: true
      volumes:
        - name: password
          secret:
            secretName: postgres
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        storageClassName: postgres
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 20Gi
    - metadata:
        name: wal
      spec:
        storageClassName: postgres
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 5Gi
---
# `kubectl cleat backup sts/postgres` snapshots both volumes at one instant.
apiVersion: groupsnapshot.storage.k8s.io/v1
kind: VolumeGroupSnapshotClass
metadata:
  name: postgres
driver: ebs.csi.aws.com
deletionPolicy: Delete
