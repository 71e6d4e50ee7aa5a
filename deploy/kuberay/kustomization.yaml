# Needs the KubeRay operator (1.6 or later) and three Secrets. See docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [mlflow.yaml, ray-cluster.yaml]
images:
  - {name: copt, newName: registry.example.com/copt}
