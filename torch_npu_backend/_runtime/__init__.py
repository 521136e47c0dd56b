"""What happens on each call: binding arguments, and choosing a program for their sizes."""
