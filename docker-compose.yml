# docker compose up                   Redis alone, on 127.0.0.1:6379
# docker compose --profile demo up    and the demo's trainer and workers
# docker compose --profile gpu up     and the PPO example on one NVIDIA GPU
# docs/deployment.md lists the variables.
name: rl-transport

x-client: &client
  depends_on: &needs-redis
    redis:
      condition: service_healthy
  environment: &address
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
  build: &gpu-build
    context: .
    args:
      EXTRAS: cuda,torch,demo
  depends_on:
    <<: *needs-redis
    gpu-namespaces:
      condition: service_started
  environment:
    <<: *address
    # The pinned torch is built for CUDA 13, which needs driver 580 or later. With this, the NVIDIA
    # Container Toolkit names that cause on an older driver, and does not start the container.
    NVIDIA_REQUIRE_CUDA: cuda>=13.0
    OMP_NUM_THREADS: "1" # the networks are small, and the containers share the cores
  # A CUDA IPC handle may not open in another PID namespace.
  pid: service:gpu-namespaces
  ipc: service:gpu-namespaces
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
      # Otherwise a server without a password refuses the other containers, and the published port.
      - --protected-mode
      - "no"
      - --requirepass
      - ${REDIS_PASSWORD:-}
    environment:
      REDIS_PASSWORD: ${REDIS_PASSWORD:-}
    healthcheck:
      # Without -e, redis-cli succeeds even while the server is loading or refuses the password.
      test:
        - CMD-SHELL
        - |
          [ -z "$$REDIS_PASSWORD" ] || export REDISCLI_AUTH="$$REDIS_PASSWORD"
          redis-cli -e -p 6379 ping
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

  # The kernel kills every process in a PID namespace when its first one ends. So the GPU containers
  # share the namespaces of this one, which does nothing, and outlast a restart of Redis.
  gpu-namespaces:
    profiles: [gpu]
    build: *gpu-build
    command: sleep infinity
    init: true
    network_mode: none
    ipc: shareable
    shm_size: ${SHM_SIZE:-2gb}

  # It resumes from the checkpoint in its volume.
  gpu-trainer:
    <<: *gpu
    command: python scripts/examples/ppo_cartpole.py trainer --device cuda --checkpoints /checkpoints
    volumes:
      - checkpoints:/checkpoints
    restart: on-failure:5

  gpu-worker-0:
    <<: *gpu
    command: python scripts/examples/ppo_cartpole.py worker --device cuda --worker 0
    restart: on-failure:5

  gpu-worker-1:
    <<: *gpu
    command: python scripts/examples/ppo_cartpole.py worker --device cuda --worker 1
    restart: on-failure:5

volumes:
  redis-data:
  checkpoints:
