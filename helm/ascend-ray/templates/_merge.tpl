{{/* Changes the first of two maps by the second. Maps are merged, and so are lists whose entries have a mountPath or a
name. Anything else is replaced, and null removes. An entry replaces its namesake whole, or a volume or a variable could
have two sources; only containers and their ports are merged. */}}
{{- define "ascend-ray.merge" -}}
{{- $target := first . }}
{{- range $key, $new := deepCopy (last .) }}
  {{- $old := get $target $key }}
  {{- if kindIs "invalid" $new }}
    {{- $_ := unset $target $key }}
  {{- else if and (kindIs "map" $old) (kindIs "map" $new) }}
    {{- include "ascend-ray.merge" (list $old $new) }}
  {{- else if and (kindIs "slice" $old) (kindIs "slice" $new) $new (include "ascend-ray.entryKey" (first $new)) }}
    {{- range $entry := $new }}
      {{- $isNew := true }}
      {{- range $old }}
        {{- if eq (include "ascend-ray.entryKey" .) (include "ascend-ray.entryKey" $entry) }}
          {{- $isNew = false }}
          {{- $namesake := . }}
          {{- if not (has $key (list "containers" "initContainers" "ports")) }}
            {{- range keys $namesake }}{{ $_ := unset $namesake . }}{{ end }}
          {{- end }}
          {{- include "ascend-ray.merge" (list $namesake $entry) }}
        {{- end }}
      {{- end }}
      {{- if $isNew }}{{ $old = append $old $entry }}{{ end }}
    {{- end }}
    {{- $_ := set $target $key $old }}
  {{- else }}
    {{- $_ := set $target $key $new }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "ascend-ray.entryKey" -}}
{{- if kindIs "map" . }}{{ .mountPath | default .name | default "" }}{{ end }}
{{- end }}

{{/* A list of values, from the most general to the most particular, as one in JSON. An empty value says nothing. */}}
{{- define "ascend-ray.layered" -}}
{{- $all := dict }}
{{- range $layer := . }}
  {{- range $key, $value := $layer }}
    {{- if and (ne $key "patch") (or $value (kindIs "bool" $value)) }}
      {{- include "ascend-ray.merge" (list $all (dict $key $value)) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $all }}
{{- end }}

{{/* The layers of a pool's pods, as JSON. A CPU model is not placed as the NPU workers are. An extra model's `worker` has
no defaults, so an empty value there was meant, and clears the others'. */}}
{{- define "ascend-ray.poolLayers" -}}
{{- $own := .pool.worker | default dict }}
{{- $pods := deepCopy .v.pods }}
{{- $worker := deepCopy .v.worker }}
{{- if ne .pool.chip .v.chip }}{{ $worker = omit $worker "nodeSelector" "affinity" "tolerations" "runtimeClassName" }}{{ end }}
{{- range $key, $value := $own }}
  {{- if not $value }}{{ $_ := unset $pods $key }}{{ $_ := unset $worker $key }}{{ end }}
{{- end }}
{{- toJson (list $pods $worker $own) }}
{{- end }}

{{/* Changes a map's numbers and booleans to the strings that Kubernetes wants. toString would write a million as 1e+06. */}}
{{- define "ascend-ray.stringify" -}}
{{- range $key, $value := . }}
  {{- if has (kindOf $value) (list "bool" "int64" "float64") }}{{ $_ := set $ $key (toJson $value) }}{{ end }}
{{- end }}
{{- end }}

{{- define "ascend-ray.stringifyPod" -}}
{{- range list .metadata.labels .metadata.annotations .spec.nodeSelector | compact }}{{ include "ascend-ray.stringify" . }}{{ end }}
{{- range concat .spec.containers (.spec.initContainers | default list) }}
  {{- range .env }}{{ include "ascend-ray.stringify" . }}{{ end }}
{{- end }}
{{- end }}

{{/* Applies `own`, a pod's layered values, to `pod`. */}}
{{- define "ascend-ray.passThrough" -}}
{{- $own := .own }}
{{- $spec := pick $own "schedulerName" "priorityClassName" "runtimeClassName" "serviceAccountName" "hostNetwork" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
{{- if $own.hostNetwork }}{{/* or the head's Service could not be looked up */}}
  {{- $_ := set $spec "dnsPolicy" "ClusterFirstWithHostNet" }}
{{- end }}
{{- with $own.podSecurityContext }}{{ $_ := set $spec "securityContext" . }}{{ end }}
{{- with $own.extraVolumes }}{{ $_ := set $spec "volumes" . }}{{ end }}
{{- include "ascend-ray.merge" (list .pod (dict "metadata" (pick $own "labels" "annotations") "spec" $spec)) }}
{{- range concat .pod.spec.containers (.pod.spec.initContainers | default list) }}
  {{- $_ := set . "securityContext" (include "ascend-ray.securityContext" $own | fromJson) }}
{{- end }}
{{- with $own.extraVolumeMounts }}
  {{- include "ascend-ray.merge" (list (first $.pod.spec.containers) (dict "volumeMounts" .)) }}
{{- end }}
{{- end }}

{{/* Kubernetes refuses to forbid escalation to a container that is privileged already. */}}
{{- define "ascend-ray.securityContext" -}}
{{- $given := .securityContext | default dict }}
{{- toJson (mergeOverwrite (ternary dict (dict "allowPrivilegeEscalation" false) (not (empty $given.privileged))) $given) }}
{{- end }}
