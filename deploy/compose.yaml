# HAProxy in front of three nodes, each beside the shop. From the repository's root:
#
#   export RINGWAY_SECRET=$(openssl rand -hex 32) RINGWAY_API_TOKEN=$(openssl rand -hex 32)
#   docker build --tag ringway . && docker compose --file deploy/compose.yaml up

x-node: &node
  image: ${RINGWAY_IMAGE:-ringway}
  restart: unless-stopped
  stop_grace_period: 45s
  read_only: true
  # Unlike the default driver, this one rotates.
  logging: { driver: local }
  environment:
    RINGWAY_SECRET: ${RINGWAY_SECRET:?make one with openssl rand -hex 32}
    RINGWAY_API_TOKEN: &token ${RINGWAY_API_TOKEN:?make one with openssl rand -hex 32}
    RINGWAY_JOIN: n1,n2,n3
    RINGWAY_EXPECT: "3"
    # Docker's private networks. Only the balancer's ports are published.
    RINGWAY_TRUSTED_PROXIES: 10.0.0.0/8,172.16.0.0/12,192.168.0.0/16
    RINGWAY_CONFIG: /etc/ringway.toml
x-config: &config ../examples/shop/ringway.toml:/etc/ringway.toml:ro
x-shop: &shop
  image: ${PYTHON_IMAGE:-python:3.11-slim}
  restart: unless-stopped
  init: true
  user: nobody
  command: [python3, /app.py]
  volumes: ["../examples/shop/app.py:/app.py:ro"]
x-shop-environment: &shop-environment
  HOST: 0.0.0.0
  PORT: "3000"
  RINGWAY_API_TOKEN: *token

services:
  balancer:
    image: ${HAPROXY_IMAGE:-haproxy:2.8}
    restart: unless-stopped
    command: [haproxy, -W, -db, -f, /etc/haproxy.cfg]
    volumes: ["./haproxy.cfg:/etc/haproxy.cfg:ro"]
    ports: ["127.0.0.1:${GATEWAY_PORT:-8080}:8080", "127.0.0.1:${API_PORT:-8081}:8081"]
  n1:
    <<: *node
    command: [serve, --name=n1, "--app=http://shop1:3000"]
    volumes: ["n1:/var/lib/ringway", *config]
    depends_on: [shop1]
  shop1:
    <<: *shop
    environment: { <<: *shop-environment, RINGWAY_API_URL: "http://n1:8081" }
  n2:
    <<: *node
    command: [serve, --name=n2, "--app=http://shop2:3000"]
    volumes: ["n2:/var/lib/ringway", *config]
    depends_on: [shop2]
  shop2:
    <<: *shop
    environment: { <<: *shop-environment, RINGWAY_API_URL: "http://n2:8081" }
  n3:
    <<: *node
    command: [serve, --name=n3, "--app=http://shop3:3000"]
    volumes: ["n3:/var/lib/ringway", *config]
    depends_on: [shop3]
  shop3:
    <<: *shop
    environment: { <<: *shop-environment, RINGWAY_API_URL: "http://n3:8081" }

volumes: { n1: {}, n2: {}, n3: {} }
