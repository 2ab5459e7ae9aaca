# Five seeds tracked to 100,000 turns stand in for all 60; the other 55 stopped at 10,000.
task: predict
data:
  example: ring-partial  # simulated; for your own, `path: FILE, FOLDER or GLOB`
band: 0.9
above: 10.4              # a specification in σ, for the probability that the minimum exceeds it
