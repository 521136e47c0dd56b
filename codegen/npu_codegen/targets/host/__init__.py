"""C++ for a Program. The hand-written part is in `native/`."""
