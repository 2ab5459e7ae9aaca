task: simulate-da
