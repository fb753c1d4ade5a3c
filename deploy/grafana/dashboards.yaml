apiVersion: 1
providers:
  - {name: draftloop, type: file, options: {path: /etc/grafana/draftloop}}
