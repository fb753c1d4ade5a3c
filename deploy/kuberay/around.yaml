# What the job needs beside the Secret `draftloop`, which docs/clusters.md describes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: draftloop}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 300Gi} # the model, and home
---
apiVersion: v1
kind: Service
metadata: {name: draftloop}
spec:
  selector: {app: draftloop-endpoint}
  ports:
    - {name: http, port: 8000}
---
# Ray, gloo and NCCL talk on ports of their own choosing, and trust whoever reaches them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: draftloop}
spec:
  podSelector:
    matchLabels: {ray.io/is-ray-node: "yes"}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/is-ray-node: "yes"}
    - ports: [{port: 8000}, {port: 8265}] # each asks for its own key
