{{/* KubeRay takes 47 characters, since it adds suffixes of its own. */}}
{{- define "ascend-ray.name" -}}
{{- if or (gt (len .Release.Name) 47) (not (regexMatch "^[a-z][-a-z0-9]*$" .Release.Name)) }}
{{- fail "KubeRay needs a release name of at most 47 letters, digits and dashes that starts with a letter" }}
{{- end }}
{{- .Release.Name }}
{{- end }}

{{- define "ascend-ray.selector" -}}
ascend-ray/release: {{ .Release.Name | quote }}
{{- end }}

{{- define "ascend-ray.labels" -}}
{{ include "ascend-ray.selector" . }}
app.kubernetes.io/name: ascend-ray
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "ascend-ray.image" -}}
{{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default (printf "%s-%s" .Chart.AppVersion .Values.chip)) | quote }}
{{- end }}
