# Makes a pool's Deployment and ScaledObject from the settings in its pool.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [model.yaml]

replacements:
  - source: {kind: Pool}
    targets:
      - select: {kind: Deployment}
        fieldPaths: [metadata.name]
        options: {delimiter: "-", index: 2}
      - select: {kind: Deployment}
        fieldPaths: ["spec.template.spec.containers.0.args.[=--pool]"]
        options: {delimiter: "=", index: 1}

  # The Deployment now has its queue's name.
  - source: {kind: Deployment}
    targets:
      - select: {kind: Deployment}
        fieldPaths:
          - spec.selector.matchLabels.[app.kubernetes.io/name]
          - spec.template.metadata.labels.[app.kubernetes.io/name]
      - select: {kind: ScaledObject}
        fieldPaths:
          - metadata.name
          - spec.scaleTargetRef.name
          - spec.triggers.[name=backlog].metadata.taskQueue
      - select: {kind: ScaledObject}
        fieldPaths: ["spec.triggers.[name=busy].metadata.query"]
        options: {delimiter: '"', index: 1}

  - source: {kind: Pool, fieldPath: model}
    targets:
      - select: {kind: Deployment}
        fieldPaths: [spec.template.spec.initContainers.0.args.0]

  - source: {kind: Pool, fieldPath: toolParser}
    targets:
      - select: {kind: Deployment}
        fieldPaths: ["spec.template.spec.initContainers.0.args.[=--tool-call-parser]"]
        options: {delimiter: "=", index: 1}

  - source: {kind: Pool, fieldPath: slots}
    targets:
      - select: {kind: Deployment}
        fieldPaths:
          - spec.template.spec.containers.0.args.[=--slots]
          - spec.template.spec.initContainers.0.args.[=--max-num-seqs]
        options: {delimiter: "=", index: 1}
      - select: {kind: ScaledObject}
        fieldPaths: [spec.advanced.scalingModifiers.target]

  - source: {kind: Pool, fieldPath: gpus}
    targets:
      - select: {kind: Deployment}
        fieldPaths: ["spec.template.spec.initContainers.0.args.[=--tensor-parallel-size]"]
        options: {delimiter: "=", index: 1}
      - select: {kind: Deployment}
        fieldPaths: ["spec.template.spec.initContainers.0.resources.limits.[nvidia.com/gpu]"]

  - source: {kind: Pool, fieldPath: maxReplicas}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.maxReplicaCount]
