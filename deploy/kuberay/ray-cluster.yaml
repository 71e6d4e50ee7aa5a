apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: copt-jobs}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: copt}
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: copt-login}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
  headGroupSpec:
    labels:
      copt/mlflow-port: "5000" # where clients find MLflow when both ports are forwarded
    rayStartParams:
      num-cpus: "0" # drivers only: a trial here could take the whole cluster down with it
    template:
      spec:
        securityContext: {fsGroup: 1000}
        containers:
          - name: ray-head
            image: copt:cpu
            env:
              - {name: COPT_JOBS_DIR, value: /data/jobs}
              - {name: MLFLOW_TRACKING_URI, value: "http://copt-mlflow:5000"}
              - name: MLFLOW_TRACKING_PASSWORD
                valueFrom:
                  secretKeyRef: {name: copt-login, key: mlflow_password}
            envFrom: [{secretRef: {name: copt-s3}}]
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts: [{name: jobs, mountPath: /data}]
        volumes:
          - name: jobs
            persistentVolumeClaim: {claimName: copt-jobs}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 64
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-worker
              image: copt:cpu
              envFrom: [{secretRef: {name: copt-s3}}]
              resources:
                requests: {cpu: "16", memory: 32Gi}
                limits: {cpu: "16", memory: 32Gi}
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: ray-worker
              image: copt:cuda
              envFrom: [{secretRef: {name: copt-s3}}]
              resources:
                requests: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "1"}
