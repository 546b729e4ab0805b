# vllm-router, for the Compose and Kubernetes files: docker build -f docker/router.Dockerfile -t vllm-router docker
FROM docker.io/library/python:3.11-slim-bookworm
RUN pip install --no-cache-dir vllm-router==0.1.17
USER 1000:1000
ENTRYPOINT ["vllm-router"]
