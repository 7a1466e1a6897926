global:
  scrape_interval: 15s
scrape_configs:
  - job_name: perdure
    # A service's name resolves to all of its replicas.
    dns_sd_configs:
      - {names: [episodes, model], type: A, port: 9464}
