apiVersion: 1
providers:
  - {name: ascend-ray, type: file, options: {path: /var/lib/grafana/dashboards}}
