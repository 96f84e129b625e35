# One tensord on each node. No cluster has run this: docs/containers.md says what is tested.
#   tensorctl keygen cluster.key
#   kubectl create secret generic tensord-key --from-file=cluster.key
#   kubectl apply -f containers/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tensord
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tensord
  # A new pod starts with an empty table, so replace each one after `tensorctl drain`.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tensord
    spec:
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      containers:
        - name: tensord
          image: tensord:0.2.0 # from containers/Dockerfile, in your registry
          command:
            - tensord
            - --set=daemon.listen=0.0.0.0:7470
            - --set=daemon.socket=/run/tensord/tensord.sock
            - --set=daemon.key_file=/etc/tensord-key/cluster.key
            - --set=limits.memory=64G # for all of a node's tensors, which their writers pay for
          readinessProbe:
            exec:
              command: [tensorctl, status]
            timeoutSeconds: 5
          # Root owns the socket's folder, and only root gets the capability, which RDMA needs.
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [IPC_LOCK]
          resources:
            requests:
              cpu: "1"
              memory: 512Mi
            # For RDMA, ask for an adapter by the name that your device plugin gives it:
            # limits:
            #   rdma/hca: 1
          volumeMounts:
            - name: socket
              mountPath: /run/tensord
            - name: key
              mountPath: /etc/tensord-key
              readOnly: true
            - name: users
              mountPath: /etc/passwd
              readOnly: true
      volumes:
        - name: socket
          hostPath:
            path: /run/tensord
            type: DirectoryOrCreate
        - name: key
          secret:
            secretName: tensord-key
            defaultMode: 0400
        - name: users
          hostPath:
            path: /etc/passwd
            type: File
