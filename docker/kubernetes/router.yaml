# vllm-router in front of two replicas of server.yaml. It sends a prompt to the replica that has its prefix cached.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: octavo-router
spec:
  selector:
    matchLabels: { app: octavo-router }
  template:
    metadata:
      labels: { app: octavo-router }
    spec:
      terminationGracePeriodSeconds: 320
      securityContext: { runAsNonRoot: true }
      containers:
        - name: router
          image: vllm-router:0.1.17
          args:
            - --host=0.0.0.0
            - --port=8000
            - --policy=cache_aware
            # Fewer than its retries, so that a request for a replica that has gone is retried on another.
            - --cb-failure-threshold=2
            - --health-check-interval-secs=5
            # The router listens only once every replica has loaded.
            - --worker-startup-timeout-secs=3600
            - --worker-urls
            - http://octavo-0.octavo:8000
            - http://octavo-1.octavo:8000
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
  name: octavo-router
spec:
  selector: { app: octavo-router }
  ports:
    - { name: http, port: 8000 }
