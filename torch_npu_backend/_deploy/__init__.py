"""From a package to a CMake project that needs no Python."""
