# From survival data to DA against turns: what the data holds, curves.csv and a plot.
task: curves
data:
  example: ring-100k    # simulated; for your own, `path: FILE, FOLDER or GLOB`
  average: phase-space  # over angles; or mean, or minimum
  step: 500
