"""What runs in the child process, around the script."""
