# One pool. kustomization.yaml fills in each word in capitals from the pool's own settings.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: perdure-model-POOL
spec:
  # An update must not wait for a spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 25%}
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app.kubernetes.io/name: QUEUE}
  template:
    metadata:
      labels: {app.kubernetes.io/name: QUEUE}
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          args:
            - worker
            - model
            - --model-url=http://127.0.0.1:8000/v1
            - --pool=POOL
            - --slots=SLOTS
            - --grace=120
            - --metrics=0.0.0.0:9464
      initContainers:
        - name: vllm
          # This makes it a sidecar, which is stopped only after the worker has drained and exited.
          restartPolicy: Always
          image: vllm/vllm-openai:v0.32.0
          args:
            - MODEL
            - --host=127.0.0.1
            - --max-num-seqs=SLOTS
            - --tensor-parallel-size=GPUS
            - --enable-auto-tool-choice
            - --tool-call-parser=PARSER
          envFrom:
            - secretRef: {name: vllm, optional: true}
          # Commands, because the kubelet cannot reach the pod's loopback address.
          startupProbe:
            exec: &health
              command:
                - python3
                - -c
                - import urllib.request as r; r.urlopen("http://127.0.0.1:8000/health")
            timeoutSeconds: 10
            failureThreshold: 180
          livenessProbe:
            exec: *health
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: GPUS}
          securityContext:
            runAsUser: 2000
            runAsGroup: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /home/vllm/.cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: QUEUE
spec:
  scaleTargetRef: {name: QUEUE}
  minReplicaCount: 0
  maxReplicaCount: 1 # The pool's maxReplicas replaces it.
  # Loading a model takes minutes, so a GPU is given up only after ten in which it was not needed.
  cooldownPeriod: 600
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 600}
    scalingModifiers:
      # The backlog alone is zero whenever the workers keep up, however busy they are.
      formula: backlog + busy
      target: SLOTS
  triggers:
    - name: backlog
      type: temporal
      authenticationRef: {name: perdure-temporal}
      metadata:
        endpointFromEnv: TEMPORAL_ADDRESS
        namespaceFromEnv: TEMPORAL_NAMESPACE
        taskQueue: QUEUE
        queueTypes: activity
    - name: busy
      type: prometheus
      metadata:
        serverAddress: PROMETHEUS_URL
        # A pool with no pods reads as idle only while Prometheus sees some other worker.
        query: sum(perdure_slots_in_use{queue="QUEUE"}) or 0 * count(perdure_slots)
        # No answer is an error, which leaves the replicas as they are.
        ignoreNullValues: "false"
        # Required, though the formula's target takes its place.
        threshold: "1"
