"""Scripts that give the figures of the manual."""
