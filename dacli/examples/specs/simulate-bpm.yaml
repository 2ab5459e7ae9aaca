task: simulate-bpm
