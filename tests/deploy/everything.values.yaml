ingress:
  enabled: true
  host: llm.example.com
  extraHosts: [rag.example.com]
  paths: [/v1, /v2/rerank]
  className: nginx
  tlsSecretName: tls
hubToken: {name: hub}
rayAuth: {secretName: ray}
service: {type: LoadBalancer, port: 80}
networkPolicy: {operatorNamespace: kuberay, clients: [{podSelector: {}}], nodes: [10.1.0.0/24]}
image: {pullSecrets: [{name: registry}]}
env: [{name: HCCL_BUFFSIZE, value: "400"}]
weights: {readOnly: true}
npu: {mountHccnConf: true}
volcano: {enabled: true, queue: inference}
extraModels:
  embedder: {model: /models/embedder, chip: cpu, worker: {hostNetwork: false, nodeSelector: {a: c}}}
pods:
  labels: {team: search}
  annotations: {note: "a: 'b' {{ c }}"}
  priorityClassName: serving
  serviceAccountName: models
  tolerations: [{key: all, operator: Exists}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: Exists}]}]
  topologySpreadConstraints: [{maxSkew: 1, topologyKey: zone, whenUnsatisfiable: ScheduleAnyway}]
  podSecurityContext: {runAsUser: 1000}
  securityContext: {capabilities: {drop: [ALL]}}
  extraVolumes: [{name: files, configMap: {name: files}}]
  extraVolumeMounts: [{name: files, mountPath: /templates}]
  patch:
    spec:
      enableServiceLinks: null
      containers: [{name: ray, livenessProbe: {failureThreshold: 40}}]
worker:
  runtimeClassName: ascend
  tolerations: [{operator: Exists}]
  nodeSelector: {a: b}
  labels: {role: ranks}
  hostNetwork: true
  securityContext: {runAsGroup: 1000}
  extraVolumeMounts: [{name: files, mountPath: /etc/ca}]
gateway:
  patch:
    spec:
      containers: [{name: ray, env: [{name: A, value: b}]}, {name: logs, image: logs}]
