{{- if .Values.ingress.enabled }}
{{- if .Values.batch.enabled }}{{ fail "a batch has no endpoint for an ingress" }}{{ end }}
{{- $own := .Values.ingress }}
{{- $hosts := prepend $own.extraHosts (required "ingress.host must name the host" $own.host) }}
{{- $streaming := dict "nginx.ingress.kubernetes.io/proxy-read-timeout" "3600" "nginx.ingress.kubernetes.io/proxy-body-size" "32m" }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "ascend-ray.name" . }}
  labels: {{- include "ascend-ray.labels" . | nindent 4 }}
  {{- include "ascend-ray.stringify" $own.annotations }}
  annotations: {{ merge dict $own.annotations $streaming | toJson }}
spec:
  {{- with $own.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $own.tlsSecretName }}
  tls:
    - {secretName: {{ quote . }}, hosts: {{ toJson $hosts }}}
  {{- end }}
  rules:
    {{- range $hosts }}
    - host: {{ quote . }}
      http:
        paths:
          {{- range $own.paths }}
          - path: {{ quote . }}
            pathType: Prefix
            backend:
              service: {name: {{ include "ascend-ray.name" $ }}, port: {name: serve}}
          {{- end }}
    {{- end }}
{{- end }}
