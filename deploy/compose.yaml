# A head, workers, and MLflow on PostgreSQL and S3. See docs/deploy.md.
name: copt

x-copt: &copt
  image: copt:cpu
  pull_policy: never # the service `bucket` builds it; several building one tag at once can fail
  init: true
  restart: unless-stopped

x-s3-login: &s3-login
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?run deploy/make-secrets}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?run deploy/make-secrets}
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-mlflow-login: &mlflow-login
  MLFLOW_TRACKING_PASSWORD: ${MLFLOW_TRACKING_PASSWORD:?run deploy/make-secrets}

x-ray-login: &ray-login
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?run deploy/make-secrets}

x-worker: &worker
  <<: *copt
  command: copt serve --join head:6379
  environment:
    <<: [*ray-login, *s3-login]
  shm_size: 2gb # `copt serve` sizes Ray's object store to fit
  depends_on:
    head: {condition: service_healthy}

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${PGPASSWORD:?run deploy/make-secrets}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck: {test: pg_isready -h 127.0.0.1 -U mlflow, interval: 3s, retries: 40}

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 gateway asks for a login, so the rest stays on the container's loopback.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -volume.max=0 -master.volumeSizeLimitMB=1024
      -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    environment: *s3-login
    volumes: ["s3:/data"]

  bucket:
    <<: *copt
    build: {context: .., dockerfile: deploy/Dockerfile}
    restart: on-failure
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        if "copt" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="copt")
    environment: *s3-login
    depends_on: [s3]

  mlflow:
    <<: *copt
    command: copt ui --host 0.0.0.0 --store postgresql+psycopg2://mlflow@postgres/mlflow --artifacts s3://copt/artifacts
    environment:
      <<: [*mlflow-login, *s3-login]
      PGPASSWORD: ${PGPASSWORD:?run deploy/make-secrets}
    ports: ["127.0.0.1:5000:5000"]
    healthcheck: {test: wget -qO- http://127.0.0.1:5000/health, interval: 3s, retries: 60}
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  head:
    <<: *copt
    command: copt serve --host 0.0.0.0 --cpus 0 --dir /data --tracking-uri http://mlflow:5000 --mlflow-port 5000
    environment:
      <<: [*ray-login, *mlflow-login, *s3-login]
    ports: ["127.0.0.1:8265:8265"]
    volumes: ["jobs:/data"]
    shm_size: 2gb
    stop_grace_period: 5m # running jobs take a last checkpoint
    healthcheck: {test: wget -qO- http://127.0.0.1:8265/api/gcs_healthz, interval: 3s, retries: 60}
    depends_on:
      mlflow: {condition: service_healthy}

  worker: *worker

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    image: copt:cuda
    build: {context: .., dockerfile: deploy/Dockerfile, args: {DEVICE: cuda}}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  jobs:
  postgres:
  s3:
