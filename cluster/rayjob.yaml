# Starts a cluster, runs one job on it and removes it. It needs KubeRay 1.6 or later.
# Set the image (see Dockerfile) and the volume claim that holds your data, then: kubectl apply -f cluster/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raydata-feed
spec:
  entrypoint: >-
    python /home/ray/examples/job.py --trainers 2 --gpus 1 --reader-resources '{"feed_reader": 1}'
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # KubeRay makes a Secret and gives it to every pod

    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # keeps readers and trainers away; the job's script runs here
        object-store-memory: "2147483648"
      template:
        spec:
          containers:
            - name: ray
              image: &image raydata-feed:0.3.0
              # Frees used rows sooner, which makes a fast feed quicker and smaller. See docs/cluster.md.
              env: &env
                - {name: RAY_free_objects_period_milliseconds, value: "10"}
              resources:
                requests: &head {cpu: "2", memory: 8Gi}
                limits: *head
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: metrics, containerPort: 8080}
              volumeMounts: &mounts
                - {name: shared-memory, mountPath: /dev/shm}
                - {name: data, mountPath: /data, readOnly: true}
          volumes:
            # The object store lives in /dev/shm, and counts against the pod's memory.
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 3Gi}
            - &data
              name: data
              persistentVolumeClaim: {claimName: training-data, readOnly: true}

    workerGroupSpecs:
      # A feed refuses resources that the present nodes lack, so this group must not start empty.
      - groupName: readers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          resources: '"{\"feed_reader\": 8}"'  # one for each CPU
          object-store-memory: "8589934592"
        template:
          spec:
            containers:
              - name: ray
                image: *image
                env: *env
                resources:
                  requests: &reader {cpu: "8", memory: 28Gi}
                  limits: *reader
                volumeMounts: *mounts
            volumes: &volumes
              - name: shared-memory
                emptyDir: {medium: Memory, sizeLimit: 10Gi}
              - *data

      - groupName: trainers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          object-store-memory: "8589934592"
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: *image
                env: *env
                resources:
                  requests: &trainer {cpu: "6", memory: 28Gi, nvidia.com/gpu: "1"}
                  limits: *trainer
                volumeMounts: *mounts
            volumes: *volumes
