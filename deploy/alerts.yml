# Prometheus rules. They assume a scrape job named draftloop.
groups:
  - name: draftloop
    rules:
      - alert: DraftloopDown
        expr: up{job="draftloop"} == 0 or draftloop:up{part="engine"} == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Requests cannot be served.
      - alert: DraftloopEngineRestarting
        expr: increase(draftloop:engine_restarts_total[30m]) > 1
        labels: {severity: critical}
        annotations:
          summary: The engine keeps being replaced. Look for a lack of memory.
      - alert: DraftloopRequestsFailing
        expr: sum without (status) (rate(draftloop:request_errors_total{status=~"5.."}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Requests are getting 5xx errors.
      - alert: DraftloopOverloaded
        expr: rate(draftloop:request_errors_total{status="429"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The queue is full, and requests are being refused.
      - alert: DraftloopPartFailing
        expr: draftloop:up{part!="engine"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Serving goes on, but {{ $labels.part }} is failing. /admin/status has the cause.
      - alert: DraftloopDroppingTraces
        expr: rate(draftloop:traces_dropped_total[10m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Traffic is not reaching the trainer.
      - alert: DraftloopDrafterRolledBack
        expr: increase(draftloop:rollbacks_total[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: A new drafter's live acceptance collapsed, and the one before it is back.
