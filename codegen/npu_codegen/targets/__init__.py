"""Each device's own rules, renderer and C++."""
