# Only kustomize reads this. It never reaches the cluster.
apiVersion: perdure/v1
kind: Pool
metadata:
  # A recipe's model.pool. Use lower-case letters, digits and '-'.
  name: default
  annotations: {config.kubernetes.io/local-config: "true"}
model: Qwen/Qwen2.5-7B-Instruct
toolParser: hermes
# Calls at once, and GPUs, for each replica.
slots: 64
gpus: 1
maxReplicas: 8
