# A prefill server and a decode server on a GPU each, behind vllm-router. Build the image with --build-arg NIXL=yes.
#   kubectl create secret generic octavo --from-literal=kv-transfer-secret=$(openssl rand -hex 16)
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: octavo-prefill
spec:
  replicas: 1
  serviceName: octavo-pd
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: octavo-pd, role: prefill }
  template:
    metadata:
      labels: { app: octavo-pd, role: prefill }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      terminationGracePeriodSeconds: 320
      securityContext: { runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: octavo
          image: octavo:0.1.0-nixl
          args:
            - serve
            - ibm-granite/granite-3.1-1b-a400m-instruct
            - --kv-offloading-size=8
            - '--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_producer"}'
            - --shutdown-timeout=300
            - --log-format=json
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: octavo, key: hf-token, optional: true }
            - name: OCTAVO_KV_TRANSFER_SECRET
              valueFrom:
                secretKeyRef: { name: octavo, key: kv-transfer-secret }
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: side-channel, containerPort: 5600 }
          resources:
            requests: { cpu: "4", memory: 24Gi }
            limits: { nvidia.com/gpu: 1 }
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache/huggingface, subPath: huggingface }
            - { name: cache, mountPath: /cache/octavo, subPath: octavo }
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 100Gi }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: octavo-decode
spec:
  replicas: 1
  serviceName: octavo-pd
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: octavo-pd, role: decode }
  template:
    metadata:
      labels: { app: octavo-pd, role: decode }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      terminationGracePeriodSeconds: 320
      securityContext: { runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: octavo
          image: octavo:0.1.0-nixl
          args:
            - serve
            - ibm-granite/granite-3.1-1b-a400m-instruct
            - --kv-offloading-size=8
            - '--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_consumer"}'
            - --shutdown-timeout=300
            - --log-format=json
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: octavo, key: hf-token, optional: true }
            - name: OCTAVO_KV_TRANSFER_SECRET
              valueFrom:
                secretKeyRef: { name: octavo, key: kv-transfer-secret }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "4", memory: 24Gi }
            limits: { nvidia.com/gpu: 1 }
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache/huggingface, subPath: huggingface }
            - { name: cache, mountPath: /cache/octavo, subPath: octavo }
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 100Gi }
---
# Headless, so that each server has a name of its own, such as octavo-prefill-0.octavo-pd.
apiVersion: v1
kind: Service
metadata:
  name: octavo-pd
spec:
  clusterIP: None
  selector: { app: octavo-pd }
  ports:
    - { name: http, port: 8000 }
---
# NIXL's own ports ask for no secret, so only the servers may reach any of each other's but the API's.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: octavo-pd
spec:
  podSelector:
    matchLabels: { app: octavo-pd }
  ingress:
    - ports: [{ port: http }]
    - from:
        - podSelector:
            matchLabels: { app: octavo-pd }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: octavo-pd-router
spec:
  selector:
    matchLabels: { app: octavo-pd-router }
  template:
    metadata:
      labels: { app: octavo-pd-router }
    spec:
      terminationGracePeriodSeconds: 320
      securityContext: { runAsNonRoot: true }
      containers:
        - name: router
          image: vllm-router:0.1.17
          args:
            - --host=0.0.0.0
            - --port=8000
            - --vllm-pd-disaggregation
            # The router listens only once every server has loaded.
            - --worker-startup-timeout-secs=3600
            # Repeat these for each further replica.
            - --prefill=http://octavo-prefill-0.octavo-pd:8000
            - --decode=http://octavo-decode-0.octavo-pd:8000
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "2", memory: 2Gi }
          startupProbe:
            tcpSocket: { port: http }
            failureThreshold: 360
          livenessProbe:
            httpGet: { path: /liveness, port: http }
          readinessProbe:
            httpGet: { path: /readiness, port: http }
---
apiVersion: v1
kind: Service
metadata:
  name: octavo-pd-router
spec:
  selector: { app: octavo-pd-router }
  ports:
    - { name: http, port: 8000 }
