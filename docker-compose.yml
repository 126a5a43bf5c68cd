# A Ray cluster on one machine. docs/cluster.md says how to start it and submit to it.

x-container: &container
  build: .
  init: true
  restart: unless-stopped

x-ray-node: &ray-node
  <<: *container
  # Ray's object store lives here, and Docker's default is 64 MB.
  shm_size: 2gb
  # For storage credentials, and whatever ${oc.env:...} names in a config.
  env_file:
    - path: .env
      required: false
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a secret, such as the output of openssl rand -hex 32}

x-health: &health
  interval: 10s
  timeout: 10s
  start_period: 60s

services:
  head:
    <<: *ray-node
    # The learner runs here. With no CPUs on offer, the rollout workers go to the other nodes.
    command: ray start --block --head --port=6379 --dashboard-host=0.0.0.0 --num-cpus=0 --object-store-memory=1000000000
    ports: ["127.0.0.1:8265:8265"]
    volumes: ["runs:/runs"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8265/api/gcs_healthz')"]

  worker:
    <<: *ray-node
    command: ray start --block --address=head:6379 --object-store-memory=1000000000
    scale: 2
    depends_on:
      head:
        condition: service_healthy
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:52365/api/local_raylet_healthz')"]

  tensorboard:
    <<: *container
    command: tensorboard --logdir=/runs --host=0.0.0.0 --port=6006
    ports: ["127.0.0.1:6006:6006"]
    volumes: ["runs:/runs:ro"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:6006/data/runs')"]

volumes:
  runs:
