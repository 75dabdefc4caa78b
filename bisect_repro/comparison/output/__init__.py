"""Compares what two commands printed and wrote, and tells their results from their times and names."""
