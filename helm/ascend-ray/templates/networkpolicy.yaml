{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "ascend-ray.name" . }}
  labels: {{- include "ascend-ray.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "ascend-ray.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Ray and the ranks use arbitrary ports, and those of the collectives have no authentication.
    - from:
        - podSelector:
            matchLabels: {{- include "ascend-ray.selector" . | nindent 14 }}
        {{- range .Values.networkPolicy.nodes }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
    - ports: [{port: 8000}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
    - ports: [{port: 8265}, {port: 8000}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
          {{- with .Values.networkPolicy.operatorNamespace }}
          namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
          {{- else }}
          namespaceSelector: {}
          {{- end }}
{{- end }}
