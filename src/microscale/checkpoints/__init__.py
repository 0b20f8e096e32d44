"""Models on disk. Each container is read into a `Checkpoint`, and written from one."""
