"""The only place that touches torch's private API. Its modules load once torch is in use."""
