{{/* The metadata of a RayService or RayJob. KubeRay makes a PodGroup from it, which MindCluster's scheduler reads. */}}
{{- define "ascend-ray.clusterMetadata" -}}
{{- $v := .Values }}
{{- $labels := include "ascend-ray.labels" . | fromYaml }}
{{- $annotations := dict }}
{{- if $v.volcano.enabled }}
  {{- with $v.volcano.queue }}{{ $_ := set $labels "volcano.sh/queue-name" . }}{{ end }}
  {{- with $v.worker.priorityClassName | default $v.pods.priorityClassName }}{{ $_ := set $labels "ray.io/priority-class-name" . }}{{ end }}
  {{- if ne $v.chip "cpu" }}{{/* or a group whose least size has no cards is given none later (plugin/job.go) */}}
    {{- $_ := set $annotations "volcano.sh/schedule.plugin" (include "ascend-ray.npuResource" $v | trimPrefix "huawei.com/") }}
  {{- end }}
  {{- if has $v.chip (list "a2" "a3") }}{{/* or the node is taken for a first 910, with two rings of four (npu/factory.go) */}}
    {{- $perNode := include "ascend-ray.perNode" $v | int }}
    {{- $policy := eq $v.chip "a3" | ternary "chip2-node16" (gt $perNode 8 | ternary "chip8-node16" "chip8-node8") }}
    {{- $_ := set $annotations "huawei.com/schedule_policy" $policy }}
  {{- end }}
  {{- include "ascend-ray.merge" (list $annotations $v.volcano.annotations) }}
{{- else if or $v.volcano.queue $v.volcano.annotations }}
  {{- fail "volcano.queue and volcano.annotations need volcano.enabled" }}
{{- end }}
{{- toJson (dict "name" (include "ascend-ray.name" .) "labels" $labels "annotations" $annotations) }}
{{- end }}

{{/* Changes `pod`, which takes `cards`. An A3's group is refused if a pod has none and does not say so (module910a3x16). */}}
{{- define "ascend-ray.onVolcano" -}}
{{- if ne (.pod.spec.schedulerName | default "volcano") "volcano" }}
  {{- fail "with volcano.enabled, every pod's schedulerName is volcano" }}
{{- end }}
{{- $_ := set .pod.spec "schedulerName" "volcano" }}
{{- if not .cards }}{{ $_ := set .pod.metadata.annotations "huawei.com/skip-ascend-plugin" "enabled" }}{{ end }}
{{- end }}
