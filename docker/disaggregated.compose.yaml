# A prefill server and a decode server on a GPU each, behind vllm-router at http://localhost:8000.
#   OCTAVO_KV_TRANSFER_SECRET=$(openssl rand -hex 16) MODEL=OWNER/NAME docker compose -f docker/disaggregated.compose.yaml up
x-server: &server
  image: octavo:nixl
  build: { context: .., dockerfile: docker/Dockerfile, args: { NIXL: "yes" } }
  volumes: ["models:/cache/huggingface", "kernels:/cache/octavo"]
  read_only: true
  restart: on-failure:3
  # Longer than --shutdown-timeout.
  stop_grace_period: 30s

services:
  prefill:
    <<: *server
    command:
      - serve
      - ${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}
      - --kv-offloading-size=8
      - '--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_producer"}'
    environment: [HF_TOKEN, OCTAVO_KV_TRANSFER_SECRET, VLLM_NIXL_SIDE_CHANNEL_HOST=prefill]
    # Remove both servers' `deploy` blocks to serve on the CPU.
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }]

  decode:
    <<: *server
    command:
      - serve
      - ${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}
      - --kv-offloading-size=8
      - '--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_consumer"}'
    environment: [HF_TOKEN, OCTAVO_KV_TRANSFER_SECRET]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }]

  router:
    image: vllm-router:0.1.17
    build: { context: ., dockerfile: router.Dockerfile }
    command:
      - --host=0.0.0.0
      - --port=8000
      - --vllm-pd-disaggregation
      - --prefill=http://prefill:8000
      - --decode=http://decode:8000
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      prefill: { condition: service_healthy }
      decode: { condition: service_healthy }

volumes:
  models:
  kernels:
