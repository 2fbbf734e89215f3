# PostgreSQL, GPU workers and the dashboard, on one host. See docs/lab.md.
name: hpo-batch

x-client: &client
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      TORCH_CUDA: ${TORCH_CUDA:-12}
  init: true
  environment:
    HPO_BATCH_STORE: postgresql://lab@db/lab
    # Not in the URL, so that it needs no escaping.
    PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in docker/.env}

services:
  db:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: lab
      POSTGRES_DB: lab
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in docker/.env}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since the server that runs during first-time set-up listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=lab]
      interval: 2s
      retries: 30

  # Optuna's first creation of its tables does not survive a race, so it happens once, before the workers.
  create:
    <<: *client
    command: [hpo-batch, run, "studies.digits:objective", --study, digits, --trials, "0"]
    volumes:
      # Likewise, the first container to mount an empty volume sets it up.
      - node:/var/lib/hpo-batch
    depends_on:
      db:
        condition: service_healthy

  worker:
    <<: *client
    command: [hpo-batch, run, "studies.digits:objective", --study, digits, --trials, "${TRIALS:-40}"]
    depends_on:
      create:
        condition: service_completed_successfully
    shm_size: 1gb
    volumes:
      # Workers on one GPU take turns through this folder. It also holds what waits out an outage.
      - node:/var/lib/hpo-batch
    deploy:
      replicas: ${WORKERS:-1}
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${GPU:-0}"]
              capabilities: [gpu]

  web:
    <<: *client
    command: [hpo-batch, serve, --host, 0.0.0.0, --port, "8000"]
    restart: unless-stopped
    depends_on:
      db:
        condition: service_healthy
    ports:
      - 127.0.0.1:8000:8000
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
      interval: 30s

volumes:
  database:
  node:
