"""What every other package builds on: settings, components, errors, files and workers."""
