task: anomalies
data:
  example: kick
