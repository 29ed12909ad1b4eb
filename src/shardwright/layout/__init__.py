"""Where the shards of a tensor lie on a mesh, and how they move. Pure values.

A mesh has *axes*, a tensor has *dims*, and a rule has *factors*.
"""
