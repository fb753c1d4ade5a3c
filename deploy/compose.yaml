# DRAFTLOOP_API_KEY=… REDIS_PASSWORD=… docker compose -f deploy/compose.yaml up
name: draftloop

x-ours: &ours
  build: {context: .., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  init: true

services:
  draftloop:
    <<: *ours
    command:
      - draftloop
      - serve
      - model=${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      - host=0.0.0.0
      - redis.url=redis://:${REDIS_PASSWORD:?choose one, of letters and digits}@redis:6379
      - mlflow.uri=http://mlflow:5000
    environment:
      DRAFTLOOP_API_KEY: ${DRAFTLOOP_API_KEY:?choose the key that clients will send}
      DRAFTLOOP_ADMIN_KEY: ${DRAFTLOOP_ADMIN_KEY:-}
    ports: ["8000:8000"]
    volumes: ["draftloop:/data"]
    shm_size: 2gb # Ray's object store
    stop_grace_period: 60s
    depends_on: [redis, mlflow]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8000/health"]
      start_period: 10m

  redis:
    image: redis:8
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --requirepass, "${REDIS_PASSWORD}"]
    volumes: ["redis:/data"]

  mlflow:
    <<: *ours
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --workers=1
      - --backend-store-uri=sqlite:////data/mlflow.db
      - --artifacts-destination=/data/artifacts
    environment:
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:5000,127.0.0.1:5000
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    volumes: ["mlflow:/data"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/source.yaml:/etc/grafana/provisioning/datasources/draftloop.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/draftloop.yaml:ro
      - ./dashboard.json:/etc/grafana/draftloop/dashboard.json:ro
      - grafana:/var/lib/grafana

volumes: {draftloop: {}, redis: {}, mlflow: {}, prometheus: {}, grafana: {}}
