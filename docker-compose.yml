# docker compose up                   Redis alone, on 127.0.0.1:6379
# docker compose --profile demo up    and the demo's trainer and workers
# docker compose --profile gpu up     and the PPO example on one NVIDIA GPU
# docs/deployment.md lists the variables.
name: rl-transport

x-client: &client
  depends_on:
    redis:
      condition: service_healthy
  environment:
    RL_TRANSPORT_URL: redis://:${REDIS_PASSWORD:-}@redis:6379
  # One /dev/shm for all, so that large payloads need not pass through Redis.
  ipc: service:redis

x-demo: &demo
  <<: *client
  profiles: [demo]
  build:
    context: .
    args:
      EXTRAS: demo

x-gpu: &gpu
  <<: *client
  profiles: [gpu]
  build:
    context: .
    args:
      EXTRAS: cuda,torch,demo
  # A CUDA IPC handle may not open in another PID namespace.
  pid: service:redis
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            device_ids: ["${GPU:-0}"]
            capabilities: [gpu]

services:
  redis:
    image: ${REDIS_IMAGE:-redis:8}
    command:
      - redis-server
      - --port
      - "6379"
      - --dir
      - /data
      - --appendonly
      - "yes"
      - --save
      - ""
      - --maxmemory
      - ${REDIS_MAXMEMORY:-4gb}
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${REDIS_PASSWORD:-}
    environment:
      REDIS_PASSWORD: ${REDIS_PASSWORD:-}
    healthcheck:
      # Without -e, redis-cli succeeds even while the server is loading or refuses the password.
      test:
        - CMD-SHELL
        - redis-cli -e -p 6379 $${REDIS_PASSWORD:+--no-auth-warning -a "$$REDIS_PASSWORD"} ping
      interval: 2s
      timeout: 3s
      retries: 5
      start_period: 2m
    ports:
      - 127.0.0.1:${REDIS_PORT:-6379}:6379
    volumes:
      - redis-data:/data
    ipc: shareable
    shm_size: ${SHM_SIZE:-2gb}
    restart: unless-stopped

  trainer:
    <<: *demo
    command: rl-transport demo --role trainer --workers ${WORKERS:-4}

  workers:
    <<: *demo
    command: rl-transport demo --role worker --workers ${WORKERS:-4}

  gpu-trainer:
    <<: *gpu
    command: python scripts/examples/ppo_cartpole.py trainer --device cuda --checkpoints /checkpoints
    volumes:
      - checkpoints:/checkpoints

  gpu-worker-0:
    <<: *gpu
    command: python scripts/examples/ppo_cartpole.py worker --device cuda --worker 0

  gpu-worker-1:
    <<: *gpu
    command: python scripts/examples/ppo_cartpole.py worker --device cuda --worker 1

volumes:
  redis-data:
  checkpoints:
