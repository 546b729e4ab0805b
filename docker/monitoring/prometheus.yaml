scrape_configs:
  - job_name: octavo
    scrape_interval: 5s
    static_configs:
      - targets: ["octavo:8000"]
