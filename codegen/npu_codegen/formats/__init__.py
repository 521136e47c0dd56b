"""Writers of file formats. They know nothing of any vendor."""
