"""planlens inside other frameworks. Each module needs its framework installed."""
