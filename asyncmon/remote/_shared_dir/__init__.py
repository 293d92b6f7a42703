"""The folder in which a service's processes add up their samples."""
