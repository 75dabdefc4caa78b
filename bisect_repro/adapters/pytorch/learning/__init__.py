"""Learns the ops of a step, so that later steps only check each op and digest its results."""
