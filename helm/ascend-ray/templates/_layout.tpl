{{/* Each pool by the name of its deployment, as JSON: its sizes, and the pods that one replica needs. */}}
{{- define "ascend-ray.pools" -}}
{{- $v := .Values }}
{{- if and $v.pools.enabled (eq $v.chip "310p") }}{{ fail "a 310P cannot be in a prefill or decode pool" }}{{ end }}
{{- if and $v.pools.enabled $v.batch.enabled }}{{ fail "a batch has no pools: nobody waits for its tokens" }}{{ end }}
{{- if and (not $v.pools.enabled) (or $v.pools.prefill $v.pools.decode) }}{{ fail "pools.prefill and pools.decode need pools.enabled" }}{{ end }}
{{- $perNode := $v.npu.perNode | default (eq $v.chip "a3" | ternary 16 8) | int }}
{{- $pools := dict }}
{{- range $name, $own := ($v.pools.enabled | ternary (pick $v.pools "prefill" "decode") (dict "engine" dict)) }}
  {{- $pool := merge dict $v.parallel $v.replicas }}
  {{- range $key, $value := $own }}{{ $_ := set $pool $key $value }}{{ end }}
  {{- if and (gt (int $pool.data) 1) (not $pool.expert) }}{{ fail "a `data` size needs parallel.expert; for independent copies, set `replicas`" }}{{ end }}
  {{- if gt (int $pool.min) (int $pool.max) }}{{ fail (printf "%s: min is %v, but max is %v" $name $pool.min $pool.max) }}{{ end }}
  {{- $groups := mul $pool.pipeline $pool.data }}
  {{- $hosts := divf (mul $groups $pool.tensor) $perNode | ceil | int }}
  {{- $perPod := $perNode }}
  {{- if le (int $pool.tensor) $perNode }}{{/* whole tensor groups in each pod */}}
    {{- $hosts = divf $groups (div $perNode $pool.tensor) | ceil | int }}
    {{- $perPod = mul $pool.tensor (divf $groups $hosts | ceil) }}
  {{- end }}
  {{- $_ := set $pool "hosts" $hosts }}
  {{- $_ := set $pool "ranksPerPod" $perPod }}
  {{- $_ := set $pools $name $pool }}
{{- end }}
{{- toJson $pools }}
{{- end }}

{{/* The options of `ascend-ray serve` or `run-batch`, as JSON. */}}
{{- define "ascend-ray.options" -}}
{{- $v := .Values }}
{{- $o := dict "model" $v.model "device" (eq $v.chip "cpu" | ternary "cpu" "npu") }}
{{- $_ := set $o "pipeline-parallel-size" $v.parallel.pipeline }}
{{- $_ := set $o "enable-expert-parallel" $v.parallel.expert }}
{{- if eq $v.chip "cpu" }}{{ $_ := set $o "cpu-threads" $v.worker.cpus }}{{ end }}
{{- with $v.servedModelName }}{{ $_ := set $o "served-model-name" . }}{{ end }}
{{- if eq $v.weights.hub "modelscope" }}{{ $_ := set $o "use-modelscope" true }}{{ end }}
{{- range $name, $pool := include "ascend-ray.pools" . | fromJson }}
  {{- $prefix := eq $name "engine" | ternary "" (printf "%s-" $name) }}
  {{- $_ := set $o (print $prefix "tensor-parallel-size") $pool.tensor }}
  {{- if $v.batch.enabled }}
    {{- $_ := set $o "data-parallel-size" (mul $pool.data (max 1 $pool.min)) }}
  {{- else }}
    {{- $_ := set $o (print $prefix "data-parallel-size") $pool.data }}
    {{- $_ := set $o (print $prefix "min-replicas") $pool.min }}
    {{- $_ := set $o (print $prefix "max-replicas") $pool.max }}
    {{- if ne $pool.min $pool.max }}{{ $_ := set $o (print $prefix "downscale-delay") $pool.downscaleDelay }}{{ end }}
  {{- end }}
{{- end }}
{{- if not $v.batch.enabled }}
  {{- $_ := set $o "api-server-count" $v.gateway.replicas }}
  {{- $_ := set $o "shutdown-timeout" $v.drainSeconds }}
  {{- $_ := set $o "dedicated-nodes" true }}
{{- end }}
{{- range $given, $value := $v.options }}
  {{- $name := $given | replace "_" "-" | trimPrefix "--" }}
  {{- if or (hasKey $o $name) (regexMatch "parallel-size$|replicas$|^api-key$|^extra-models$" $name) }}
    {{- fail (printf "options.%s: the chart derives this from its other values; install one release for each model" $given) }}
  {{- end }}
  {{- $_ := set $o $name $value }}
{{- end }}
{{- toJson $o }}
{{- end }}

{{- define "ascend-ray.serveConfig" -}}
proxy_location: EveryNode
http_options: {host: 0.0.0.0, port: 8000}
applications:
  - name: ascend-ray
    import_path: ascend_ray.cluster.deploy:build
    args: {{ include "ascend-ray.options" . }}
{{- end }}
