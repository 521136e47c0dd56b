"""Facts about a Graph that hold for every call. Nothing here changes a Graph."""
