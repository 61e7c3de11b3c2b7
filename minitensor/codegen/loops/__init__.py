"""What every kernel family builds with: loops, points, passes, and legalizing."""
