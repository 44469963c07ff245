{{- $wanted := toString .Values.podMonitor.enabled }}
{{- $possible := .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor" }}
{{- if and (not .Values.batch.enabled) (or (eq $wanted "true") (and (eq $wanted "auto") $possible)) }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "ascend-ray.name" . }}
  labels: {{ merge dict .Values.podMonitor.labels (include "ascend-ray.labels" . | fromYaml) | toJson }}
spec:
  # Any pod's port answers for the whole service, so scraping more than one would count everything twice.
  selector:
    matchLabels: {{- include "ascend-ray.selector" . | nindent 6 }}
      ray.io/node-type: head
  podMetricsEndpoints:
    - {port: serve, path: /metrics, interval: {{ quote .Values.podMonitor.interval }}}
{{- end }}
