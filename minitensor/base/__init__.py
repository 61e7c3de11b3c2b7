"""What all layers share: settings, counters, meshes, targets, files, and hooks for observers."""
