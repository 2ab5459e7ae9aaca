# A free kick that decoheres, with coupling and synchrotron sidebands, and a fifth of its monitors faulty.
#   dacli train configs/simulate-bpm.yaml
task: simulate-bpm
simulation:
  monitors: 60
  turns: 512
  decay: 200
  coupling: 0.2
  synchrotron: 0.5
  faults: 0.2
