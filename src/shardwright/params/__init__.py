"""Parameters as they are stored between steps, and the hooks that last for the process."""
