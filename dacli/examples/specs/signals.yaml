task: signals
data:
  example: signals
reference_rows: 1000
