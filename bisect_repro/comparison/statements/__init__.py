"""Follows a difference back through the user's statements, to those that had equal inputs."""
