"""One thread's recorder, and its parts: steps, call sites, kept values and commits."""
