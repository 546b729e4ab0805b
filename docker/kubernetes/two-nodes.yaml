# DeepSeek-R1 on two nodes of eight H100s. It needs the LeaderWorkerSet controller, and a claim named octavo-models
# that both nodes can mount. Add your cluster's RDMA resource to the limits, or NCCL uses TCP.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: octavo-nodes
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        labels: { app: octavo-nodes, role: leader }
        annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
      spec:
        terminationGracePeriodSeconds: 320
        securityContext: &pod-security { runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch }
        tolerations: &tolerations
          - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
        containers:
          - name: octavo
            image: &image octavo:0.1.0
            args: &args
              - serve
              - deepseek-ai/DeepSeek-R1
              - --tensor-parallel-size=16
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --shutdown-timeout=300
              - --log-format=json
            env: &env
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: { name: octavo, key: hf-token, optional: true }
              - name: VLLM_API_KEY
                valueFrom:
                  secretKeyRef: { name: octavo, key: api-key, optional: true }
            ports:
              - { name: http, containerPort: 8000 }
            resources: &resources
              requests: { cpu: "32", memory: 128Gi }
              limits: { nvidia.com/gpu: 8 }
            # Only node 0 serves HTTP, and it ends when the other does.
            livenessProbe:
              httpGet: { path: /health/live, port: http }
              timeoutSeconds: 5
            readinessProbe:
              httpGet: { path: /health, port: http }
              periodSeconds: 2
            volumeMounts: &mounts
              - { name: models, mountPath: /cache/huggingface, subPath: huggingface }
              - { name: models, mountPath: /cache/octavo, subPath: octavo }
              - { name: shared-memory, mountPath: /dev/shm }
        volumes: &volumes
          - name: models
            persistentVolumeClaim: { claimName: octavo-models }
          # NCCL needs more than a container's default.
          - name: shared-memory
            emptyDir: { medium: Memory, sizeLimit: 4Gi }
    workerTemplate:
      metadata:
        labels: { app: octavo-nodes, role: worker }
      spec:
        terminationGracePeriodSeconds: 320
        securityContext: *pod-security
        tolerations: *tolerations
        containers:
          - { name: octavo, image: *image, args: *args, env: *env, resources: *resources, volumeMounts: *mounts }
        volumes: *volumes
---
apiVersion: v1
kind: Service
metadata:
  name: octavo-nodes-api
spec:
  selector: { app: octavo-nodes, role: leader }
  ports:
    - { name: http, port: 8000 }
---
# The nodes trust whoever reaches their ports, so other pods get only the API.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: octavo-nodes
spec:
  podSelector:
    matchLabels: { app: octavo-nodes }
  ingress:
    - ports: [{ port: 8000 }]
    - from:
        - podSelector:
            matchLabels: { app: octavo-nodes }
