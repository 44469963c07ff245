global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  # One target is enough: any gateway answers for the whole service.
  - job_name: ascend-ray
    static_configs:
      - targets: ["server:8000"]
