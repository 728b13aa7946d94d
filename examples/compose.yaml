# Databases for local development, each set to keep what it has acknowledged. Start the one you need:
#
#   docker compose -f examples/compose.yaml up --wait postgres
#
# They listen on loopback only. The passwords are not for production.
name: agentdock

services:
  # postgresql://agentdock:agentdock@127.0.0.1:5432/agentdock
  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: agentdock
      POSTGRES_PASSWORD: agentdock
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      test: pg_isready --host 127.0.0.1 --username agentdock
      interval: 2s
      retries: 30

  # mongodb://agentdock:agentdock@127.0.0.1:27017/
  mongodb:
    image: mongo:8
    environment:
      MONGO_INITDB_ROOT_USERNAME: agentdock
      MONGO_INITDB_ROOT_PASSWORD: agentdock
    ports: ["127.0.0.1:27017:27017"]
    volumes: ["mongodb:/data/db"]
    healthcheck:
      # By the service's name, since the server that creates the first user listens on loopback alone.
      test: mongosh --host mongodb --quiet --eval "db.runCommand('ping')"
      interval: 2s
      retries: 30

  # redis://:agentdock@127.0.0.1:6379
  redis:
    image: redis:8
    command: redis-server --requirepass agentdock --appendonly yes --appendfsync always --maxmemory-policy noeviction
    environment:
      REDISCLI_AUTH: agentdock
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      test: redis-cli ping | grep PONG
      interval: 2s
      retries: 30

volumes:
  postgres:
  mongodb:
  redis:
