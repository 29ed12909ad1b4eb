"""The passes that turn a program's blocks into compiled functions. Start at `regions`."""
