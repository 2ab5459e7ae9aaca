task: simulate-profiles
