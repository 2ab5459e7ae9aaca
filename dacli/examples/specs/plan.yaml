task: plan
data:
  example: ring-100k
until: 100000
replay: true
