"""The loss model of a partly tracked study, and the planner that chooses which particles to track next."""
