# Two replicas and PostgreSQL behind HAProxy. Put cloud.bundle beside this file, readable by user
# 10001, and run: POSTGRES_PASSWORD=... docker compose up --detach
name: hushfleet

services:
  cloud:
    build:
      context: ../..
      dockerfile: deploy/cloud/Dockerfile
    deploy:
      # A replica opens 8 connections and one for each core, and PostgreSQL allows 100.
      replicas: 2
      resources:
        limits: {cpus: "${CLOUD_CPUS:-2}"}
    environment:
      HUSHFLEET_DATA: postgresql://hushfleet@database/hushfleet
      PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
      # To keep large ciphertext in S3, set these in your own environment.
      HUSHFLEET_OBJECTS:
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_REGION:
    secrets: [cloud.bundle]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    restart: unless-stopped
    depends_on:
      database:
        condition: service_healthy

  database:
    image: postgres:17
    environment:
      POSTGRES_USER: hushfleet
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, hushfleet]
      interval: 5s
    restart: unless-stopped

  balancer:
    image: haproxy:3.2
    ports: ["7450:7450"]
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    restart: unless-stopped
    depends_on: [cloud]

secrets:
  cloud.bundle:
    file: cloud.bundle

volumes:
  database:
