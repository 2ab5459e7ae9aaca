# Find the faulty monitors of a simulated kick. With its optics, polarity and turn offsets are found too.
#   dacli train configs/anomalies.yaml
task: anomalies
data:
  example: kick       # or `path:` with files, folders or globs
  turns: "0:256"      # optional: counted from 0, without the last
optics: ../dacli/examples/data/kick-twiss.tfs
