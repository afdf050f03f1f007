"""The step that every method ends in, and how higher layers talk to it."""
