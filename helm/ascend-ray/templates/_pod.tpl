{{/* A pod of the cluster. Takes root, role, own (its values) and resources. */}}
{{- define "ascend-ray.pod" -}}
{{- $v := .root.Values }}
{{- $hasRanks := not (has .role (list "head" "gateway")) }}
{{- $volumes := include "ascend-ray.volumes" (dict "v" $v "role" .role "hasRanks" $hasRanks) | fromYamlArray }}
{{- $annotations := deepCopy (.own.annotations | default dict) }}
{{- if eq $v.upgrade "new-cluster" }}{{/* KubeRay would apply a change of the Serve config alone in place */}}
  {{- $_ := set $annotations "ascend-ray/options" (include "ascend-ray.options" .root | sha256sum) }}
{{- end -}}
metadata:
  labels: {{- include "ascend-ray.selector" .root | nindent 4 }}
  annotations: {{ toJson $annotations }}
spec:
  terminationGracePeriodSeconds: {{ add $v.drainSeconds 30 }}
  enableServiceLinks: false
  imagePullSecrets: {{ toJson $v.image.pullSecrets }}
  nodeSelector: {{ toJson .own.nodeSelector }}
  tolerations: {{ toJson .own.tolerations }}
  {{- with .own.runtimeClassName }}
  runtimeClassName: {{ quote . }}
  {{- end }}
  containers:
    - name: ray
      image: {{ include "ascend-ray.image" .root }}
      imagePullPolicy: {{ $v.image.pullPolicy }}
      securityContext: {allowPrivilegeEscalation: false}
      resources: {{ toJson .resources }}
      ports:
        - {name: serve, containerPort: 8000}
        {{- if eq .role "head" }}
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        {{- end }}
      env: {{- include "ascend-ray.env" $v | nindent 8 }}
      # KubeRay adds the readiness probe. Neither of these waits for the model, and a load that fills the disk's
      # queue or the cores gets five minutes.
      startupProbe:
        httpGet: {path: /api/healthz, port: 52365}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 120
      livenessProbe:
        httpGet: {path: /api/healthz, port: 52365}
        periodSeconds: 15
        timeoutSeconds: 10
        failureThreshold: 20
      {{- if and (ne .role "head") (not $v.batch.enabled) }}
      lifecycle:
        preStop:
          exec:
            command: [bash, -c, "python -m ascend_ray.cluster.drain_node {{ $v.drainSeconds }}"]
      {{- end }}
      volumeMounts:
        {{- range $volumes }}
        - {{ pick . "name" "mountPath" "readOnly" | toJson }}
        {{- end }}
  volumes:
    {{- range $volumes }}
    - {{ omit . "mountPath" "readOnly" | toJson }}
    {{- end }}
{{- end }}

{{/* Each volume together with its mount. */}}
{{- define "ascend-ray.volumes" -}}
{{- $v := .v }}
{{- if and $v.weights.claimName $v.weights.hostPath }}{{ fail "set weights.claimName or weights.hostPath, not both" }}{{ end }}
- name: shared-mem
  mountPath: /dev/shm
  emptyDir: {medium: Memory, sizeLimit: {{ .hasRanks | ternary $v.worker.sharedMemoryGi 1 }}Gi}
- {name: cache, mountPath: /cache, emptyDir: {}}
{{- if or $v.weights.claimName $v.weights.hostPath }}
- name: weights
  mountPath: {{ quote $v.weights.mountPath }}
  readOnly: {{ $v.weights.readOnly }}
  {{- if $v.weights.claimName }}
  persistentVolumeClaim: {claimName: {{ quote $v.weights.claimName }}}
  {{- else }}
  hostPath: {path: {{ quote $v.weights.hostPath }}, type: Directory}
  {{- end }}
{{- end }}
{{- if and $v.batch.enabled (eq .role "head") }}
- name: batch
  mountPath: /batch
  persistentVolumeClaim: {claimName: {{ required "batch.claimName must name the claim with the files" $v.batch.claimName | quote }}}
{{- end }}
{{- if and .hasRanks (ne $v.chip "cpu") $v.npu.mountDriver }}
{{- range $number, $path := list "/usr/local/Ascend/driver" "/usr/local/dcmi" "/usr/local/bin/npu-smi" "/etc/ascend_install.info" }}
- {name: driver-{{ $number }}, mountPath: {{ $path }}, readOnly: true, hostPath: {path: {{ $path }}}}
{{- end }}
{{- end }}
{{- end }}

{{/* deploy/ray.env gives the reasons for Ray's. */}}
{{- define "ascend-ray.env" -}}
- {name: RAY_worker_niceness, value: "0"}
- {name: RAY_USAGE_STATS_ENABLED, value: "0"}
- {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
- {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
- {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
- {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "3600"}
{{- if and (or .weights.claimName .weights.hostPath) (not .weights.readOnly) }}
- {name: HF_HOME, value: {{ printf "%s/huggingface" .weights.mountPath | quote }}}
- {name: MODELSCOPE_CACHE, value: {{ printf "%s/modelscope" .weights.mountPath | quote }}}
{{- end }}
{{- if .apiKey.name }}
- {name: VLLM_API_KEY, valueFrom: {secretKeyRef: {{ toJson .apiKey }}}}
{{- end }}
{{- if .hubToken.name }}
- name: {{ eq .weights.hub "modelscope" | ternary "MODELSCOPE_API_TOKEN" "HF_TOKEN" }}
  valueFrom: {secretKeyRef: {{ toJson .hubToken }}}
{{- end }}
{{- range .env }}
- {{ toJson . }}
{{- end }}
{{- end }}
