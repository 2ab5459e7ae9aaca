task: forecast
data:
  example: ring-100k
model:
  kind: ensemble
