"""What all kernel families use to build loops, and the passes that follow on those loops."""
