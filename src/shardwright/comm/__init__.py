"""Jobs, process groups and meshes. Nothing here knows of graphs."""
