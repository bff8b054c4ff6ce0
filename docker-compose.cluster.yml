# docker compose -f docker-compose.cluster.yml up --wait
# A Redis Cluster of three shards, at redis://127.0.0.1:7000. docs/deployment.md has the details.
name: rl-transport-cluster

# A cluster tells its clients where each shard is. All shards share one network namespace and
# announce 127.0.0.1, so that address is right both among them and on the host.
x-shard: &shard
  image: ${REDIS_IMAGE:-redis:8}
  network_mode: service:cluster
  restart: unless-stopped

services:
  # Holds the namespace and its ports, and forms the cluster at the first start.
  cluster:
    image: ${REDIS_IMAGE:-redis:8}
    init: true
    command:
      - sh
      - -ec
      - |
        [ -z "$$REDIS_PASSWORD" ] || export REDISCLI_AUTH="$$REDIS_PASSWORD"
        for port in 7000 7001 7002; do
          until redis-cli -e -p $$port ping; do sleep 1; done
        done
        redis-cli -p 7000 cluster info | grep -q cluster_slots_assigned:16384 ||
          redis-cli --cluster create 127.0.0.1:7000 127.0.0.1:7001 127.0.0.1:7002 --cluster-yes
        exec sleep infinity
    environment:
      REDIS_PASSWORD: ${REDIS_PASSWORD:-}
    healthcheck:
      test:
        - CMD-SHELL
        - |
          [ -z "$$REDIS_PASSWORD" ] || export REDISCLI_AUTH="$$REDIS_PASSWORD"
          for port in 7000 7001 7002; do
            redis-cli -p $$port cluster info | grep -q cluster_state:ok || exit 1
          done
      interval: 2s
      timeout: 3s
      retries: 5
      start_period: 2m
    ports:
      - 127.0.0.1:7000:7000
      - 127.0.0.1:7001:7001
      - 127.0.0.1:7002:7002
    restart: unless-stopped

  shard-0:
    <<: *shard
    command: >-
      redis-server --port 7000 --cluster-port 17000
      --cluster-enabled yes --cluster-announce-ip 127.0.0.1
      --dir /data --appendonly yes --save "" --requirepass "${REDIS_PASSWORD:-}"
      --maxmemory ${REDIS_MAXMEMORY:-4gb} --maxmemory-policy noeviction --protected-mode no
    volumes:
      - shard-0:/data

  shard-1:
    <<: *shard
    command: >-
      redis-server --port 7001 --cluster-port 17001
      --cluster-enabled yes --cluster-announce-ip 127.0.0.1
      --dir /data --appendonly yes --save "" --requirepass "${REDIS_PASSWORD:-}"
      --maxmemory ${REDIS_MAXMEMORY:-4gb} --maxmemory-policy noeviction --protected-mode no
    volumes:
      - shard-1:/data

  shard-2:
    <<: *shard
    command: >-
      redis-server --port 7002 --cluster-port 17002
      --cluster-enabled yes --cluster-announce-ip 127.0.0.1
      --dir /data --appendonly yes --save "" --requirepass "${REDIS_PASSWORD:-}"
      --maxmemory ${REDIS_MAXMEMORY:-4gb} --maxmemory-policy noeviction --protected-mode no
    volumes:
      - shard-2:/data

volumes:
  shard-0:
  shard-1:
  shard-2:
