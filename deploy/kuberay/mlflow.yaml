apiVersion: apps/v1
kind: Deployment
metadata: {name: copt-mlflow}
spec:
  selector:
    matchLabels: {app: copt-mlflow}
  template:
    metadata:
      labels: {app: copt-mlflow}
    spec:
      containers:
        - name: mlflow
          image: copt:cpu
          command: [copt, ui, --host, 0.0.0.0]
          env:
            - name: MLFLOW_TRACKING_PASSWORD
              valueFrom:
                secretKeyRef: {name: copt-login, key: mlflow_password}
          envFrom:
            - secretRef: {name: copt-store}
            - secretRef: {name: copt-s3}
          ports: [{name: http, containerPort: 5000}]
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
---
apiVersion: v1
kind: Service
metadata: {name: copt-mlflow}
spec:
  selector: {app: copt-mlflow}
  ports: [{name: http, port: 5000}]
