# A target over two nodes of 8 GPUs, and its drafter on one more GPU. Needs the LeaderWorkerSet controller
# and an RDMA device plugin.
# No image is published: build the Dockerfile beside this file, and give its name to kubernetes.sh. That puts it in
# place of spectre-jax:placeholder, and makes the Secret spectre-tokens. API keys go in the Secret spectre-keys.
apiVersion: v1
kind: ConfigMap
metadata: {name: spectre}
data:
  MODEL: Qwen/Qwen3-235B-A22B
  DRAFT_MODEL: Qwen/Qwen3-0.6B
---
# Downloads and compiled programs. A restart replaces the target's pods, so a volume of their own would be lost.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: spectre-cache}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Ti}}
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: spectre-target}
spec:
  replicas: 1
  startupPolicy: LeaderCreated  # The leader can't become ready without its followers.
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart  # A host can't rejoin a running group.
    workerTemplate:
      metadata:
        labels: {app: spectre-target, role: follower}
      spec:
        <<: &pod
          terminationGracePeriodSeconds: 60  # The leader drains for 30 s, and followers wait 40 s for it.
          automountServiceAccountToken: false
          securityContext: {runAsNonRoot: true, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
          volumes:
            - {name: cache, persistentVolumeClaim: {claimName: spectre-cache}}
            - {name: shm, emptyDir: {medium: Memory}}  # NCCL needs more than a container's 64 MB.
        containers:
          - &target  # Followers open no HTTP port, so they have no probe.
            name: target
            image: spectre-jax:placeholder
            envFrom: [{configMapRef: {name: spectre}}, {secretRef: {name: spectre-keys, optional: true}}]
            env:
              - {name: SPECTRE_DIST_TOKEN, valueFrom: {secretKeyRef: {name: spectre-tokens, key: SPECTRE_DIST_TOKEN}}}
              - {name: SPECTRE_DRAFT_TOKEN, valueFrom: {secretKeyRef: {name: spectre-tokens, key: SPECTRE_DRAFT_TOKEN}}}
              - {name: NCCL_NET, value: IB}  # InfiniBand or RoCE. NCCL would otherwise fall back to TCP in silence.
            args:
              - serve
              - --model=$(MODEL)
              - --tp=16  # size × GPUs in a pod
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --dist-init-addr=$(LWS_LEADER_ADDRESS):29500
              - --drafter=spectre-drafter:50051
              - --drafter-plaintext
              - --host=0.0.0.0
              - --port=30000
            resources:
              requests: {cpu: "16", memory: 128Gi}
              limits: {nvidia.com/gpu: 8, rdma/rdma_shared_device_a: 1}  # as your RDMA device plugin names it
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            volumeMounts:
              - {name: cache, mountPath: /cache}
              - {name: shm, mountPath: /dev/shm}
    leaderTemplate:
      metadata:
        labels: {app: spectre-target, role: leader}
      spec:
        <<: *pod
        containers:
          - <<: *target
            ports: [{name: http, containerPort: 30000}]
            # Two hours to download, load and compile. The other probes wait for this one.
            startupProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5, failureThreshold: 720}
            readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
            livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5, failureThreshold: 6}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: spectre-drafter}
spec:
  replicas: 1
  strategy: {type: Recreate}  # Needs no second GPU. The target decodes alone meanwhile.
  selector:
    matchLabels: {app: spectre-drafter}
  template:
    metadata:
      labels: {app: spectre-drafter}
    spec:
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
      volumes:
        - {name: cache, persistentVolumeClaim: {claimName: spectre-cache}}
      containers:
        - name: drafter
          image: spectre-jax:placeholder
          envFrom: [{configMapRef: {name: spectre}}, {secretRef: {name: spectre-keys, optional: true}}]
          env:
            - {name: SPECTRE_DRAFT_TOKEN, valueFrom: {secretKeyRef: {name: spectre-tokens, key: SPECTRE_DRAFT_TOKEN}}}
          args: [serve, --model=$(DRAFT_MODEL), --host=0.0.0.0, --port=30001, --draft-port=50051]
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: cache, mountPath: /cache}
          ports: [{name: http, containerPort: 30001}, {name: draft, containerPort: 50051}]
          startupProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5, failureThreshold: 180}
          readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5, failureThreshold: 6}
---
# The name spectre-target is taken: the controller makes a headless Service of it, by which the hosts find the leader.
apiVersion: v1
kind: Service
metadata: {name: spectre}
spec:
  selector: {app: spectre-target, role: leader}
  ports: [{name: http, port: 30000, targetPort: http}]
---
apiVersion: v1
kind: Service
metadata: {name: spectre-drafter}
spec:
  selector: {app: spectre-drafter}
  ports: [{name: http, port: 30001, targetPort: http}, {name: draft, port: 50051, targetPort: draft}]
---
# HTTP is open to the pods of this namespace that have the label spectre-client=true.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: spectre-target}
spec:
  podSelector: {matchLabels: {app: spectre-target}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {spectre-client: "true"}}}]
      ports: [{port: 30000}]
    - from: [{podSelector: {matchLabels: {app: spectre-target}}}]  # On every port, since NCCL picks its own.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: spectre-drafter}
spec:
  podSelector: {matchLabels: {app: spectre-drafter}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {spectre-client: "true"}}}]
      ports: [{port: 30001}]
    - from: [{podSelector: {matchLabels: {app: spectre-target, role: leader}}}]
      ports: [{port: 50051}]
