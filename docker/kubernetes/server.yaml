# A small model on one GPU. Set the image, the model, the resources and the volume's size.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: octavo
spec:
  replicas: 1
  serviceName: octavo
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: octavo }
  template:
    metadata:
      labels: { app: octavo }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      # Longer than the preStop pause and --shutdown-timeout together.
      terminationGracePeriodSeconds: 320
      securityContext: { runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: octavo
          image: octavo:0.1.0
          args: [serve, ibm-granite/granite-3.1-1b-a400m-instruct, --shutdown-timeout=300, --log-format=json]
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: octavo, key: hf-token, optional: true }
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: { name: octavo, key: api-key, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { nvidia.com/gpu: 1 }
          # The server is alive, and not ready, while it loads and while it drains.
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
          lifecycle:
            # Time for the Service to stop sending requests here.
            preStop:
              exec: { command: [sleep, "5"] }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache/huggingface, subPath: huggingface }
            - { name: cache, mountPath: /cache/octavo, subPath: octavo }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        # With several GPUs, NCCL needs more than a container's default.
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 4Gi }
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 100Gi }
---
# Headless, so that each replica also has a name of its own, such as octavo-0.octavo.
apiVersion: v1
kind: Service
metadata:
  name: octavo
spec:
  clusterIP: None
  selector: { app: octavo }
  ports:
    - { name: http, port: 8000 }
