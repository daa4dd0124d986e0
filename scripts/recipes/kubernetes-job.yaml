# Set the image, the bucket and the secret, then:   kubectl apply -f kubernetes-job.yaml   (Kubernetes 1.31 or later)
apiVersion: batch/v1
kind: Job
metadata:
  name: expmgr-llm
spec:
  backoffLimit: 3
  # Start the next pod only once this one has saved and gone.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # Evicted, drained or lost with its node, even if there was no time to save.
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      # Preempted, or failed within preemption.max_restarts: run again, at no cost to backoffLimit.
      - action: Ignore
        onExitCodes: {containerName: train, operator: In, values: [75]}
      # Stopped on purpose.
      - action: FailJob
        onExitCodes: {containerName: train, operator: In, values: [130]}
  template:
    spec:
      restartPolicy: Never
      # GKE's spot nodes give a pod 15 s, whatever it asks for. Elsewhere raise this and grace_seconds together.
      terminationGracePeriodSeconds: 15
      containers:
        - name: train
          image: registry.example.com/my-training:latest
          # No shell in between, which would keep SIGTERM to itself.
          command: [python, -m, expmgr.train]
          args:
            - +exp=llm
            - run.root=s3://my-bucket/runs
            - preemption.grace_seconds=15
          envFrom:
            # The AWS settings and MLFLOW_TRACKING_URI.
            - secretRef: {name: expmgr}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        # Loader workers and NCCL pass tensors through /dev/shm, of which a pod otherwise has 64 MB.
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
