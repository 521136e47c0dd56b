"""A Program: ordered tasks, the kernel registry, the memory plan and the argument table."""
