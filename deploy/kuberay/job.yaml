# Two replicas of two GPUs and a trainer's GPU. Put your own image in all three places.
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: draftloop}
spec:
  entrypoint: >-
    draftloop serve --config /etc/draftloop/config.yaml host=0.0.0.0
    placement=cluster placement.device=gpu tensor_parallel=2
  runtimeEnvYAML: |
    env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "60"}
  backoffLimit: 1000
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} # it runs the endpoint and holds home
      template:
        metadata:
          labels: {app: draftloop-endpoint}
        spec:
          securityContext: {fsGroup: 1000}
          terminationGracePeriodSeconds: 90
          containers:
            - name: ray-head
              image: draftloop:0.2.0
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
                - {name: config, mountPath: /etc/draftloop, readOnly: true}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: draftloop}
            - name: config
              secret: {secretName: draftloop}
    workerGroupSpecs:
      - groupName: engines
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        template:
          spec:
            containers:
              - name: ray-worker
                image: draftloop:0.2.0
                resources:
                  limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "2"}
      - groupName: trainer
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        template:
          spec:
            containers:
              - name: ray-worker
                image: draftloop:0.2.0
                resources:
                  limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
