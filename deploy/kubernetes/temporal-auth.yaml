# KEDA signs in to Temporal as the workers do. It passes over keys that the Secret lacks.
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: perdure-temporal
spec:
  secretTargetRef:
    - {parameter: apiKey, name: perdure, key: TEMPORAL_API_KEY}
    - {parameter: cert, name: perdure, key: TEMPORAL_TLS_CLIENT_CERT_DATA}
    - {parameter: key, name: perdure, key: TEMPORAL_TLS_CLIENT_KEY_DATA}
    - {parameter: ca, name: perdure, key: TEMPORAL_TLS_SERVER_CA_CERT_DATA}
