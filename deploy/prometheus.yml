global: {scrape_interval: 15s}
rule_files: [alerts.yml]
scrape_configs:
  - job_name: draftloop
    static_configs:
      - targets: ["draftloop:8000"]
