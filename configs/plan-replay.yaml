# What would a plan have saved? Replay one on a complete study, beside the full scan and a forecast.
task: plan
data:
  example: ring-100k  # simulated; for your own, `path: FILE, FOLDER or GLOB`
until: 100000
budget: 0.1           # a share of the full scan's particle-turns
goal: mean            # or minimum; or proof, with `above`
replay: true
