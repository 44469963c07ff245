{{- if not .Values.batch.enabled }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ include "ascend-ray.name" . }}
  labels: {{- include "ascend-ray.labels" . | nindent 4 }}
spec:
  upgradeStrategy:
    type: {{ eq .Values.upgrade "new-cluster" | ternary "NewCluster" "None" }}
  rayClusterDeletionDelaySeconds: {{ max 60 .Values.drainSeconds }}
  # KubeRay makes this Service, and points it at the new cluster once that is serving.
  serveService:
    metadata:
      name: {{ include "ascend-ray.name" . }}
      annotations: {{ toJson .Values.service.annotations }}
    spec:
      type: {{ .Values.service.type }}
      ports:
        - {name: serve, port: {{ .Values.service.port }}, targetPort: 8000}
  serveConfigV2: | {{- include "ascend-ray.serveConfig" . | nindent 4 }}
  rayClusterConfig: {{- include "ascend-ray.cluster" . | trim | nindent 4 }}
{{- end }}
