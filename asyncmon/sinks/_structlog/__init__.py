"""Events as structlog entries, and structlog entries as events."""
