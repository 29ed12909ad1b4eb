"""Other tools' interfaces, over this engine."""
