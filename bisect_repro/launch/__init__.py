"""Runs the user's command under the recorder, and supervises it."""
