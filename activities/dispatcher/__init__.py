"""The dispatcher starts a run's episodes and sees each through to its outcome."""
