{{/* The RayCluster of a service or a job. */}}
{{- define "ascend-ray.cluster" -}}
{{- $v := .Values }}
rayVersion: {{ $v.rayVersion | quote }}
{{- if not $v.batch.enabled }}
enableInTreeAutoscaling: true
autoscalerOptions: {version: v2, idleTimeoutSeconds: 60}
{{- end }}
{{- if $v.rayAuth.enabled }}
authOptions:
  mode: token
  {{- with $v.rayAuth.secretName }}
  secretName: {{ quote . }}
  {{- end }}
{{- end }}
{{- with $v.faultTolerance.redisAddress }}
gcsFaultToleranceOptions:
  redisAddress: {{ quote . }}
  {{- if $v.faultTolerance.password.name }}
  redisPassword: {valueFrom: {secretKeyRef: {{ toJson $v.faultTolerance.password }}}}
  {{- end }}
{{- end }}
headGroupSpec:
  rayStartParams: {num-cpus: "0", object-store-memory: "268435456"}
  template: {{- include "ascend-ray.pod" (dict "root" . "role" "head" "own" $v.head "resources" $v.head.resources) | nindent 4 }}
workerGroupSpecs:
  {{- if not $v.batch.enabled }}
  - groupName: gateway
    replicas: {{ $v.gateway.replicas }}
    minReplicas: {{ $v.gateway.replicas }}
    maxReplicas: {{ $v.gateway.replicas }}
    rayStartParams:
      num-cpus: "0"
      object-store-memory: "268435456"
      resources: {{ dict "ascend-ray-gateway" 1 | toJson | quote | squote }}
    template: {{- include "ascend-ray.pod" (dict "root" . "role" "gateway" "own" $v.gateway "resources" $v.gateway.resources) | nindent 6 }}
  {{- end }}
  {{- range $name, $pool := include "ascend-ray.pools" . | fromJson }}
  {{- $ranks := int $pool.ranksPerPod }}
  {{- $cpus := mul $ranks $v.worker.cpus }}
  {{- $limits := dict "cpu" (toString $cpus) "memory" (printf "%dGi" (add (mul $ranks $v.worker.memoryGi) $v.worker.sharedMemoryGi)) }}
  {{- $declared := dict (printf "ascend-ray-%s" $name) 1 }}
  {{- if ne $v.chip "cpu" }}
    {{- $_ := set $limits ($v.npu.resourceName | default (eq $v.chip "310p" | ternary "huawei.com/Ascend310P" "huawei.com/Ascend910")) (toString $ranks) }}
    {{- $_ := set $declared "NPU" $ranks }}
  {{- end }}
  {{- $first := max 1 $pool.min }}
  - groupName: {{ $name }}
    numOfHosts: {{ $pool.hosts }}
    replicas: {{ $first }}
    minReplicas: {{ $v.batch.enabled | ternary $first $pool.min }}
    maxReplicas: {{ $v.batch.enabled | ternary $first $pool.max }}
    rayStartParams:
      num-cpus: {{ quote $cpus }}
      object-store-memory: "268435456"
      resources: {{ toJson $declared | quote | squote }}
    template: {{- include "ascend-ray.pod" (dict "root" $ "role" $name "own" $v.worker "resources" (dict "requests" $limits "limits" $limits)) | nindent 6 }}
  {{- end }}
{{- end }}
