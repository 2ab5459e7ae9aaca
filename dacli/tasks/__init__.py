"""One package per domain, each with its configs, its API functions, its tasks, reports and plots."""
