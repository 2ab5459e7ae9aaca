# Forecast the trend and the remainder of each curve, and add them up.
data:
  example: ring-10k
  step: 100
split:
  train: 20
  observe: 2000
model:
  kind: modular
  decompose: true
  trend_window: 10  # Points, not turns.
