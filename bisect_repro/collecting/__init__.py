"""Gathers what a command printed and wrote, once it has ended. This runs in the launcher, never in the script."""
