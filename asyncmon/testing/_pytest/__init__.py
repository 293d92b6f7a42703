"""What the pytest plugin loads once a suite uses asyncmon."""
