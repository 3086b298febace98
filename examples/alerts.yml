# A Prometheus rule for kernelmark's monitor. List this file under `rule_files`.
groups:
  - name: kernelmark
    rules:
      - alert: ScopeSlowedDown
        # Each scope's mean time now, against its own an hour ago. Scopes under 50 µs are too noisy.
        expr: |
          (rate(kernelmark_scope_seconds_sum[5m]) / rate(kernelmark_scope_seconds_count[5m]) > 50e-6)
            / (rate(kernelmark_scope_seconds_sum[5m] offset 1h) / rate(kernelmark_scope_seconds_count[5m] offset 1h))
            > 1.08
        for: 10m
        annotations:
          summary: "{{ $labels.scope }} in {{ $labels.graph }} takes {{ $value | humanize }} times as long as an hour ago"
