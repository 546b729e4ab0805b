# octavo on a GPU, with Prometheus and a Grafana dashboard at http://localhost:3000.
#   MODEL=OWNER/NAME docker compose -f docker/compose.yaml up
services:
  octavo:
    image: octavo
    build: { context: .., dockerfile: docker/Dockerfile }
    command: [serve, "${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}"]
    environment: [HF_TOKEN, VLLM_API_KEY]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/cache/huggingface", "kernels:/cache/octavo"]
    read_only: true
    restart: on-failure:3
    # Longer than --shutdown-timeout.
    stop_grace_period: 30s
    # Remove this block to serve on the CPU.
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    volumes: ["./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro"]

  grafana:
    image: docker.io/grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/octavo.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./monitoring/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./monitoring/dashboard.json:/etc/grafana/octavo.json:ro

volumes:
  models:
  kernels:
