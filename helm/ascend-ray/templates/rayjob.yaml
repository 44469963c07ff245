{{- if .Values.batch.enabled }}
{{- $files := dict "input-file" (printf "/batch/%s" .Values.batch.input) "output-file" (printf "/batch/%s" .Values.batch.output) }}
{{- $config := merge $files (include "ascend-ray.options" . | fromJson) | toJson }}
apiVersion: ray.io/v1
kind: RayJob
metadata: {{ include "ascend-ray.clusterMetadata" . }}
spec:
  # The options travel as a variable, so that no shell reads them.
  entrypoint: bash -c 'printenv BATCH_CONFIG | ascend-ray run-batch --config /dev/stdin'
  runtimeEnvYAML: {{ dict "env_vars" (dict "BATCH_CONFIG" $config) | toJson | quote }}
  submissionMode: HTTPMode
  backoffLimit: {{ .Values.batch.retries }}
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec: {{- include "ascend-ray.cluster" . | trim | nindent 4 }}
{{- end }}
